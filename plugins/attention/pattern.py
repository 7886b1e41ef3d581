"""Finds self-attention from its softmax, and defines it with one QKV projection."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, integers, is_constant, producer, sole_reader, source
from tokenrt.plugins.attention import KIND
from tokenrt.plugins.matching import (
    FarMissError,
    Match,
    define_norm,
    define_tokens,
    expect_norm,
    expect_residual,
    next_node,
    scaled_source,
)
from tokenrt.plugins.matching.attention import heads_at


def match(node: gs.Node) -> Match | None:
    heads = heads_at(node)
    if not heads or node.inputs[0].shape[2] != node.inputs[0].shape[3]:
        _explain_other_attention(node)
        return None
    norm = expect_norm(source(heads.inputs[1]), "what comes before it")
    x, count = norm.inputs[0], heads.count
    _, tokens, width = x.shape
    layers = heads.projections(norm.outputs[0], norm.outputs[0])
    weight = np.hstack([each.weight for each in layers])
    qkv = replace(layers[0], weight=weight, bias=np.hstack([each.bias for each in layers]))
    output, queries = expect_residual(heads.project.output, x), tokens
    if cut := _leading_tokens(output):  # only these need a query
        output, queries = cut, cut.shape[1]

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = qkv.define(d, "qkv", define_norm(d, "norm", x, norm))
        y = d.node("Reshape", "to_heads", y, integers(0, tokens, 3 * count, width // count))
        parts = [
            d.node("Slice", role, y, *map(integers, (at * count, (at + 1) * count, 2)))
            for at, role in enumerate("qkv")
        ]
        attributes, residual = {"heads": count, "epsilon": epsilon_of(norm)}, x
        if queries < tokens:
            parts[0] = define_tokens(d, "read_queries", parts[0], 0, queries)
            residual = define_tokens(d, "read_tokens", x, 0, queries)
        y = d.node("Add", "residual", residual, heads.define(d, parts, queries, width))
        return Group(KIND, attributes, [x]), y

    return Match([x], output, define)


def _leading_tokens(tensor: gs.Tensor) -> gs.Tensor | None:
    """`tensor[:, :count]`, if that is all that is read of it."""
    cut = sole_reader(tensor, "Slice")
    if not cut or not all(map(is_constant, cut.inputs[1:])):
        return None
    starts, _, *axes = (each.values.tolist() for each in cut.inputs[1:])
    return cut.outputs[0] if (starts, axes) == ([0], [[1]]) else None


def _explain_other_attention(node: gs.Node) -> None:
    """Raises if the node is the softmax of a multi-head attention that has no kernel."""
    if node.op != "Softmax" or len(node.inputs[0].shape) != 4:
        return
    mixing, logits = next_node(node.outputs[0]), scaled_source(node.inputs[0])[0]
    if not mixing or mixing.op not in ("MatMul", "IsNaN", "Where"):  # those two guard a mask
        return
    if producer(logits, "Add", "Where"):
        raise FarMissError("it adds a bias or a mask to its logits", "use neither")
    queries, keys = node.inputs[0].shape[2:]
    if queries != keys:
        raise FarMissError(
            "its keys are made from other tokens than its queries, as in a reduced-key attention",
            "make its queries, keys and values from the same tokens",
        )
    raise FarMissError(
        "its queries, keys and values are not linear layers of the same tokens",
        "put nothing but changes of layout between those layers and the attention",
    )
