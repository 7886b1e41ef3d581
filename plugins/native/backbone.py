"""Recognises convolutions with what follows them, pooling, and changes of type."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from tokenrt.plugins.native.typed import TypedGraph, Walk, Wired, attributes, has_only
from tokenrt.plugins.steps.stem import CHANNELS, POOLING

PLAIN = {"dilations": [1, 1], "auto_pad": b"NOTSET"}
WIDEST_PADDED_WINDOW = 15  # `convolve` marks a window's padding with a bit for each line and column


def geometry(graph: TypedGraph, node: NodeProto) -> tuple[int, int, int] | None:
    """A plain, square convolution's side, stride and padding."""
    weight, stated = graph.constant(graph.read(node.input[1]).stored), attributes(node)
    strides, pads = stated.get("strides", [1]), stated.get("pads", [0])
    if (
        weight is None
        or weight.ndim != 4
        or {len({*each}) for each in (weight.shape[2:], strides, pads)} != {1}
    ):
        return None
    is_plain = has_only(node, group=1, kernel_shape=None, strides=None, pads=None, **PLAIN)
    return (
        (weight.shape[2], strides[0], pads[0]) if is_plain and pads[0] < weight.shape[2] else None
    )


def stem(graph: TypedGraph, node: NodeProto) -> Wired | None:
    if node.op_type != "Cast" or node.input[0] != "images" or len(graph.readers("images")) > 1:
        return None
    walk = graph.walk(node)
    turn, centre = walk.step("Transpose"), walk.step("Sub")
    if not turn or attributes(turn) != {"perm": [0, 3, 1, 2]} or not centre:
        return None
    offsets, scale = graph.constant(centre.input[1]), walk.constant_step("Mul", (3, 1, 1))
    if (to_int8 := walk.quantiser()) is not None:
        walk.step("DequantizeLinear")
    conv, size = walk.step("Conv"), graph.port("images").shape[:2]
    if offsets is None or offsets.shape != (3, 1, 1) or scale is None or not conv:
        return None
    constants = graph.layer(conv, "stem")
    if not constants or geometry(graph, conv) != (7, 2, 3) or walk.port().shape[0] not in CHANNELS:
        return None
    if size[0] % 2 or size[1] % 2:
        return None
    constants |= {"pixels.centre": offsets, "pixels.scale": scale}
    constants |= (
        {} if to_int8 is None else {"stem.gain": to_int8[0] * constants["stem.input_scale"]}
    )
    relu = bool(walk.step("Relu"))
    op = graph.wire("Stem", walk, ["images"], constants, walk.quantiser(), relu=relu)
    return replace(op, name=conv.name)


def convolution(graph: TypedGraph, node: NodeProto) -> Wired | None:
    if node.op_type != "Conv" or not (shape := geometry(graph, node)):
        return None
    constants, walk, inputs = graph.layer(node, "conv"), graph.walk(node), [node.input[0]]
    if not constants or constants["conv.weight"].shape[1] % 32:
        return None
    if shape[2] and shape[0] > WIDEST_PADDED_WINDOW:
        return None
    add = walk.peek("Add")
    if add and graph.constant(other := walk.other_input(add)) is None:
        is_same = graph.read(other).stored == graph.read(walk.tensor).stored
        if (
            not is_same
            and graph.port(other).shape == walk.port().shape
            and not walk.port().shape[0] % 32
        ):
            inputs.append(other)
            walk.take(add)
    relu = bool(walk.step("Relu"))
    to_int8 = None if walk.port().shape[0] % 32 else walk.quantiser()
    return graph.wire(
        "Convolution", walk, inputs, constants, to_int8, stride=shape[1], pad=shape[2], relu=relu
    )


def max_pool(graph: TypedGraph, node: NodeProto) -> Wired | None:
    if (
        node.op_type != "MaxPool"
        or len(node.output) > 1
        or not POOLING.keys() <= attributes(node).keys()
    ):
        return None
    channels, height, width = graph.port(node.input[0]).shape
    is_plain = has_only(node, ceil_mode=0, storage_order=0, **POOLING, **PLAIN)
    if not is_plain or channels not in CHANNELS or height % 2 or width % 2:
        return None
    walk, scale = graph.walk(node), graph.read(node.input[0]).scale
    if scale is not None:  # it pools the steps themselves, so the next quantiser must be the same
        to_int8 = walk.quantiser()
        if to_int8 is None or not np.allclose(to_int8[0] * scale, 1):
            return None
    return graph.wire("MaxPool", walk, node.input[:1], {})


def with_pooled_stem(ops: list[Wired], outputs: Collection[str]) -> list[Wired]:
    """A stem that only a pooling reads takes that in, so that one kernel can do both."""
    first = next((op for op in ops if op.node.kind == "Stem"), None)
    if first is None or first.outputs[0] in outputs:
        return ops
    readers = [op for op in ops if first.outputs[0] in (each.stored for each in op.inputs)]
    if [op.node.kind for op in readers] != ["MaxPool"]:
        return ops
    (pool,) = readers
    settings = {**first.node.attributes, "pooled": True}
    node = replace(first.node, attributes=settings, output=pool.node.output)
    both = replace(first, node=node, outputs=pool.outputs, covers=[*first.covers, *pool.covers])
    return [both if op is first else op for op in ops if op is not pool]


def mean(graph: TypedGraph, node: NodeProto) -> Wired | None:
    """Over a map's pixels or over tokens, as (batch, channels)."""
    if (
        node.op_type not in ("GlobalAveragePool", "ReduceMean")
        or graph.read(node.input[0]).scale is not None
    ):
        return None
    walk, shape = graph.walk(node), graph.port(node.input[0]).shape
    if node.op_type == "ReduceMean":
        axes = graph.constant(node.input[1]) if len(node.input) > 1 else None
        if axes is None or sorted(axes % (len(shape) + 1)) != ([2, 3] if len(shape) == 3 else [1]):
            return None
    walk.step("Reshape")
    channels = shape[0] if len(shape) == 3 else shape[-1]
    if len(shape) not in (2, 3) or walk.port().shape != (channels,) or channels % 32:
        return None
    return graph.wire("Mean", walk, node.input[:1], {})


def quantise(graph: TypedGraph, node: NodeProto) -> Wired | None:
    """A launch of its own, for a tensor that is also read as it is."""
    if node.op_type not in ("Mul", "QuantizeLinear") or graph.constant(node.input[0]) is not None:
        return None
    walk = Walk(graph, node.input[0], [], only=node)
    shape = walk.port().shape
    if not shape or not all(shape):  # it has no channels, or its batch is not first
        return None
    to_int8 = walk.quantiser(with_shift=True)
    if to_int8 is None or to_int8.shape[1] % 32:
        return None
    return graph.wire("Convert", walk, node.input[:1], {}, to_int8)


def dequantise(graph: TypedGraph, name: str) -> Wired:
    """For an op that takes only FP16, where the plan holds INT8."""
    made = graph.wire("Convert", Walk(graph, name, [f"{name}:fp16"]), [name], {})
    return replace(made, covers=[])
