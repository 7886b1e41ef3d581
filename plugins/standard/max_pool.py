"""MaxPool: 3x3 with stride 2, on FP16 or INT8."""

import numpy as np
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.standard.graph import PLAIN, MatchedOp, TypedGraph, has_only
from tokenrt.plugins.steps.stem import CHANNELS, POOLING, max_pool

KIND = "MaxPool"


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    if node.op_type != "MaxPool" or len(node.output) > 1:
        return None
    if not POOLING.keys() <= attributes(node).keys():
        return None
    channels, height, width = graph.port(node.input[0]).shape
    is_plain = has_only(node, ceil_mode=0, storage_order=0, **POOLING, **PLAIN)
    if not is_plain or channels not in CHANNELS or height % 2 or width % 2:
        return None
    walk, scale = graph.walk(node), graph.read(node.input[0]).scale
    if scale is not None:  # raw INT8 values are pooled, so the output must have the same scale
        to_int8 = walk.quantiser()
        if to_int8 is None or not np.allclose(to_int8[0] * scale, 1):
            return None
    return graph.wire(KIND, walk, node.input[:1], {})


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    _, height, width = node.inputs[0].shape
    max_pool(planner, inputs[0], (height, width), output)


RECOGNISERS = [recognise]
