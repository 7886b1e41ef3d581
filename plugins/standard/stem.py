"""Stem: uint8 pixels, their normalisation, the 7x7 convolution with stride 2, and ReLU."""

from collections.abc import Collection
from dataclasses import replace

from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.standard.convolution import geometry
from tokenrt.plugins.standard.graph import MatchedOp, TypedGraph, to_stored
from tokenrt.plugins.steps.products import Epilogue
from tokenrt.plugins.steps.stem import CHANNELS, stem_layer, stem_steps

KIND = "Stem"
GOES_FIRST = True


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    if node.op_type != "Cast" or node.input[0] != "images" or len(graph.readers("images")) > 1:
        return None
    walk = graph.walk(node)
    transpose, centre = walk.step("Transpose"), walk.step("Sub")
    if not transpose or attributes(transpose) != {"perm": [0, 3, 1, 2]} or not centre:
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
    if to_int8 is not None:
        constants["stem.gain"] = to_int8[0] * constants["stem.input_scale"]
    relu = bool(walk.step("Relu"))
    op = graph.wire(KIND, walk, ["images"], constants, walk.quantiser(), relu=relu)
    return replace(op, name=conv.name)


def with_pooled_stem(ops: list[MatchedOp], outputs: Collection[str]) -> list[MatchedOp]:
    """Merges the stem with a MaxPool that is its only reader, so that one kernel can run both."""
    stem = next((op for op in ops if op.node.kind == "Stem"), None)
    if stem is None or stem.outputs[0] in outputs:
        return ops
    readers = [op for op in ops if stem.outputs[0] in (each.stored for each in op.inputs)]
    if [op.node.kind for op in readers] != ["MaxPool"]:
        return ops
    (pool,) = readers
    settings = {**stem.node.attributes, "pooled": True}
    node = replace(stem.node, attributes=settings, output=pool.node.output)
    merged = replace(stem, node=node, outputs=pool.outputs, covers=[*stem.covers, *pool.covers])
    return [merged if op is stem else op for op in ops if op is not pool]


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    height, width, _ = node.inputs[0].shape
    layer = to_stored(node, stem_layer(node))
    epilogue = Epilogue(relu=bool(node.attributes["relu"]))
    is_pooled = bool(node.attributes.get("pooled"))
    stem_steps(planner, layer, inputs[0], (height, width), output, epilogue, is_pooled)


RECOGNISERS = [recognise]
