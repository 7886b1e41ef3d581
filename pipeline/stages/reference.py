"""The FP32 graph's outputs on the probe's images, which all precisions share."""

from dataclasses import dataclass

import numpy as np
import onnx

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle.probe import Probe, probe_images
from tokenrt.calib.overflow import overflowing_nodes
from tokenrt.graphs.groups import open_graph
from tokenrt.pipeline.stages.graphs import ModelGraph


@dataclass(frozen=True)
class ReferenceRun:
    probe: bytes  # with no tolerance yet
    overflowing: list[str]  # nodes whose values do not fit FP16


def run_reference(graph: ModelGraph) -> ReferenceRun:
    images, backend = probe_images(graph.size), CpuBackend(onnx.load_from_string(graph.content))
    outputs = [backend.run(image[None]) for image in images]
    logits = np.concatenate([each["logits"] for each in outputs])
    masks = np.array([each["mask"][0] for each in outputs if "mask" in each], np.uint8)
    overflowing = overflowing_nodes(open_graph(graph.content), images)
    return ReferenceRun(Probe(images, logits, masks, 0).encode(), overflowing)
