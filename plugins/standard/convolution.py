"""Convolution: a square one, with its bias, a skip connection, ReLU, and rounding to INT8."""

from dataclasses import replace

from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.standard.graph import (
    PLAIN,
    MatchedOp,
    TypedGraph,
    has_only,
    input_scale,
    output_gain,
    to_stored,
)
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.products import Epilogue, Windows, convolution
from tokenrt.plugins.steps.tiles import MAP_TILES

KIND = "Convolution"

WIDEST_PADDED_WINDOW = 15  # `convolve` marks a window's padding with a bit for each line and column


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    if node.op_type != "Conv" or not (shape := geometry(graph, node)):
        return None
    constants, walk, inputs = graph.layer(node, "conv"), graph.walk(node), [node.input[0]]
    if not constants or constants["conv.weight"].shape[1] % 32:
        return None
    side, stride, pad = shape
    if pad and side > WIDEST_PADDED_WINDOW:
        return None
    add, is_aligned = walk.peek("Add"), walk.port().shape[0] % 32 == 0
    if add and graph.constant(other := walk.other_input(add)) is None:
        is_same = graph.read(other).stored == graph.read(walk.tensor).stored
        if not is_same and graph.port(other).shape == walk.port().shape and is_aligned:
            inputs.append(other)
            walk.take(add)
    relu = bool(walk.step("Relu"))
    to_int8 = walk.quantiser() if is_aligned else None
    return graph.wire(KIND, walk, inputs, constants, to_int8, stride=stride, pad=pad, relu=relu)


def geometry(graph: TypedGraph, node: NodeProto) -> tuple[int, int, int] | None:
    """A plain, square convolution's side, stride and padding."""
    weight, stated = graph.constant(graph.read(node.input[1]).stored), attributes(node)
    strides, pads = stated.get("strides", [1]), stated.get("pads", [0])
    if weight is None or weight.ndim != 4:
        return None
    if any(len(set(each)) != 1 for each in (weight.shape[2:], strides, pads)):
        return None
    is_plain = has_only(node, group=1, kernel_shape=None, strides=None, pads=None, **PLAIN)
    side = weight.shape[2]
    return (side, strides[0], pads[0]) if is_plain and pads[0] < side else None


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (_, height, width), settings = node.inputs[0].shape, node.attributes
    windows = Windows(height, width, int(settings["stride"]), int(settings["pad"]))
    epilogue = Epilogue(relu=bool(settings["relu"]))
    if len(inputs) > 1:
        gain = output_gain(node) * input_scale(node, 1)
        residual_gain = None if (gain == 1).all() else gain
        epilogue = replace(epilogue, residual=inputs[1], residual_gain=residual_gain)
    layer = to_stored(node, PackedLayer.read(node, "conv"))
    convolution(planner, layer, inputs[0], output, windows, MAP_TILES, epilogue)


RECOGNISERS = [recognise]
