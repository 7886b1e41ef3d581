"""Finds the nodes whose values do not fit FP16."""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from tokenrt.backends.cpu import open_session
from tokenrt.errors import TokenrtError
from tokenrt.graphs.groups import OpenGraph, layer_of
from tokenrt.graphs.nodes import is_constant
from tokenrt.graphs.protos import to_model

LARGEST_SAFE = 65504 / 4  # room for images that were not seen


def overflowing_nodes(opened: OpenGraph, images: Iterable[np.ndarray]) -> list[str]:
    """The nodes that read or write a value near FP16's limit when these images run in FP32."""
    graph = opened.graph
    names = [each.name for node in graph.nodes for each in node.outputs if each.dtype == np.float32]
    model = to_model(graph.nodes, graph.inputs, [])
    for name in names:
        for op in ("ReduceMax", "ReduceMin"):
            model.graph.node.append(helper.make_node(op, [name], [f"{name}:{op}"], keepdims=0))
            model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}:{op}"))
    session = open_session(model, optimise=False)
    peaks = np.zeros(len(names))
    for image in images:
        extremes = np.abs(session.run(None, {"images": image[None]})).reshape(-1, 2)
        peaks = np.maximum(peaks, extremes.max(1))
    if np.isnan(peaks).any():
        raise TokenrtError(f"{names[np.isnan(peaks).argmax()]} is NaN in FP32. Check the weights.")
    large = {name for name, peak in zip(names, peaks, strict=True) if peak > LARGEST_SAFE}

    def is_large(tensor: gs.Tensor) -> bool:
        if not is_constant(tensor):
            return tensor.name in large
        return tensor.dtype == np.float32 and np.abs(tensor.values).max(initial=0) > LARGEST_SAFE

    return [layer_of(n) for n in graph.nodes if any(map(is_large, (*n.inputs, *n.outputs)))]
