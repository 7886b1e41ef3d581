"""Watches each layer's input while the FP32 graph runs."""

from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.backends.cpu import open_session
from tokenrt.calib.layers import GraphLayer, find_skips
from tokenrt.graphs.protos import to_model
from tokenrt.utils.console import progress

SAMPLE_VALUES = 600_000  # kept for each layer, however many images there are


@dataclass
class Observed:
    """A tensor's statistics for each image and channel, and a sample of its rows."""

    tensor: gs.Tensor
    axis: int  # of the channels
    lows: list[np.ndarray] = field(default_factory=list)
    highs: list[np.ndarray] = field(default_factory=list)
    means: list[np.ndarray] = field(default_factory=list)
    rows: list[np.ndarray] = field(default_factory=list)

    def add(self, values: np.ndarray, images: int) -> None:
        values = np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis])
        self.lows.append(values.min(0))
        self.highs.append(values.max(0))
        self.means.append(values.mean(0))
        count = min(len(values), SAMPLE_VALUES // (images * values.shape[1]) + 2)
        picks = np.random.default_rng(len(self.rows)).choice(len(values), count, replace=False)
        picks[0] = 0  # a class token is one row of hundreds, but the one that matters most
        self.rows.append(values[picks])


def observe(
    graph: gs.Graph, layers: dict[str, GraphLayer], images: np.ndarray
) -> dict[str, Observed]:
    sites = {
        name: Observed(layer.node.inputs[0], 1 if layer.is_convolution else -1)
        for name, layer in layers.items()
        if layer.can_be_int8
    }
    sites |= {
        skip.name: Observed(skip.add.inputs[skip.at], 1) for skip in find_skips(graph, layers)
    }
    tensors = {site.tensor.name: site.tensor for site in sites.values()}
    session = open_session(to_model(graph.nodes, graph.inputs, list(tensors.values())))
    for image in progress(images, "measuring activations"):
        values = dict(zip(tensors, session.run(None, {"images": image[None]}), strict=True))
        for site in sites.values():
            site.add(values[site.tensor.name], len(images))
    return sites
