"""Linear: a layer on a few tokens, alone, after a LayerNorm, or stacked with its siblings."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.standard.graph import Arrays, MatchedOp, TypedGraph, Walk, has_only
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.products import Epilogue, linear, normalised_linear

KIND = "Linear"

FEW_TOKENS = 64


def sibling_linears(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    """FP16 layers on the same tokens, or on the parts of a Split, stacked into one product.

    Every layer runs on every row, and each layer's output is one block of the result.
    """
    if node.op_type not in ("Split", "MatMul") or graph.constant(node.input[0]) is not None:
        return None
    x, is_split = graph.read(node.input[0]), node.op_type == "Split"
    shape = graph.port(x.stored).shape
    if len(shape) != 2 or (is_split and attributes(node).get("axis") != 1):
        return None
    pieces, covers = (list(node.output), [node.name]) if is_split else ([x.stored], [])
    rows = list(accumulate((graph.port(each).shape[0] for each in pieces), initial=0))
    layers, parts, width = [], {}, 0
    for piece, first, end in zip(pieces, rows, rows[1:], strict=False):
        for reader in graph.readers(piece):
            found = half_linear(graph, reader, "linear")
            if not found or (outputs := len(found[0]["linear.bias"])) % 16:
                if covers:
                    return None
                continue
            layer, walk = found
            readers = {each and each.op_type for each in graph.readers(walk.tensor)}
            if not readers <= {"Projector", "Tokenizer"}:  # only these can read strided rows
                return None
            layers.append(layer)
            covers += walk.covers
            parts[walk.tensor] = (first, end - first, width, outputs)
            width += outputs
    if len(layers) < 2 or node.name not in covers:
        return None
    stacked = {name: np.concatenate([each[name] for each in layers], -1) for name in layers[0]}
    op = graph.wire(KIND, Walk(graph, x.stored, covers), node.input[:1], stacked)
    output = replace(op.node, output=Port((shape[0], width)))
    return replace(op, node=output, outputs=[f"{node.name}:stacked"], parts=parts)


def after_norm(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    is_norm = node.op_type == "LayerNormalization"
    if not is_norm or not has_only(node, axis=-1, epsilon=None, stash_type=1):
        return None
    walk, affine = graph.walk(node), list(map(graph.constant, node.input[1:]))
    if (to_int8 := walk.quantiser(with_shift=True)) is not None:
        walk.step("DequantizeLinear")
    found = _linear(graph, walk.peek("MatMul"), "linear")
    if not found or len(affine) != 2 or any(each is None or each.ndim != 1 for each in affine):
        return None
    if graph.read(node.input[0]).scale is not None:
        return None
    constants, after = found
    constants |= dict(zip(("norm.gain", "norm.shift"), affine, strict=True))  # type: ignore[arg-type]
    if to_int8 is not None:
        smoothing = to_int8 * constants["linear.input_scale"]
        constants |= {"linear.gain": smoothing[0], "linear.shift": smoothing[1]}
    whole = Walk(graph, after.tensor, walk.covers + after.covers)
    epsilon = attributes(node).get("epsilon", 1e-5)
    return graph.wire(KIND, whole, node.input[:1], constants, epsilon=epsilon)


def alone(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    found = _linear(graph, node, "linear")
    return found and graph.wire(KIND, found[1], node.input[:1], found[0])


def _linear(graph: TypedGraph, node: NodeProto | None, role: str) -> tuple[Arrays, Walk] | None:
    """A MatMul by a constant, on a few rows, with its bias."""
    if not node or node.op_type != "MatMul" or node.name in graph.covered:
        return None
    constants, walk = graph.layer(node, role), graph.walk(node)
    if not constants:
        return None
    weight = constants[f"{role}.weight"]
    if weight.ndim != 2 or len(weight) % 32:
        return None
    *rows, width = walk.port().shape
    if len(rows) > 1 or sum(rows) > FEW_TOKENS:
        return None
    bias = walk.constant_step("Add", (width,))
    return constants | ({} if bias is None else {f"{role}.bias": bias}), walk


def half_linear(graph: TypedGraph, node: NodeProto | None, role: str) -> tuple[Arrays, Walk] | None:
    found = _linear(graph, node, role)
    return found if found and f"{role}.input_scale" not in found[0] else None


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    x, layer = inputs[0], PackedLayer.read(node, "linear")
    if "epsilon" in node.attributes:
        layer, epsilon = layer.after(*norm_of(node, "norm")), node.attributes["epsilon"]
        normalised_linear(planner, layer, x, output, epsilon, Epilogue(), single_tactic=True)
    else:
        linear(planner, layer, x, output, Epilogue(), single_tactic=True)


RECOGNISERS = [sibling_linears, after_norm, alone]
