"""Finds VT's transformer from its softmax over the tokens, and defines it."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, lengths, producer, source
from tokenrt.plugins.matching import (
    Match,
    NearMissError,
    define_norm,
    expect,
    expect_norm,
    expect_residual,
    next_node,
    require_multiple,
    scaled_source,
)
from tokenrt.plugins.matching.linear import expect_linear, linear_before
from tokenrt.plugins.token_transformer import KIND

MOST_TOKENS = 64


def match(node: gs.Node) -> Match | None:
    if node.op != "Softmax" or len(node.inputs[0].shape) != 3:
        return None
    logits, scale = scaled_source(node.inputs[0])
    product, mix = producer(logits, "MatMul"), next_node(node.outputs[0])
    sides = [layer for each in product.inputs if (layer := linear_before(each))] if product else []
    if len(sides) != 2 or not mix or mix.op != "MatMul":
        return None
    (key, tokens), (query, other) = sides
    count = lengths(node.inputs[0])[1]
    is_self_attention = source(other) is source(tokens)
    if not is_self_attention or len(source(tokens).shape) > 3 or count > 2 * MOST_TOKENS:
        return None  # not self-attention, or self-attention on a map
    norm = expect_norm(tokens, "what comes before its attention")
    if mix.inputs[1] is not tokens:
        raise NearMissError("it projects its values", "mix the normalised tokens themselves")
    if count > MOST_TOKENS:
        raise NearMissError(f"it has {count} tokens", f"use at most {MOST_TOKENS}")
    x = norm.inputs[0]
    after = next_node(expect_residual(mix.outputs[0], tokens))
    mixed = expect(after, "LayerNormalization", "what follows its attention").outputs[0]
    second_norm = expect_norm(mixed, "what follows its attention")
    expand = expect_linear(next_node(mixed), "what follows its second LayerNorm")
    activation = expect(next_node(expand.output), "Relu", "its activation")
    project = expect_linear(next_node(activation.outputs[0]), "what follows its ReLU")
    for inner in (key, expand):
        require_multiple(len(inner.bias), 32, "an inner width")
    key = key.times(scale)

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = define_norm(d, "norm", x, norm)
        keys, queries = key.define(d, "key", y), query.define(d, "query", y)
        columns = d.node("Transpose", "queries_last", queries, perm=[0, 2, 1])
        shares = d.node("Softmax", "softmax", d.node("MatMul", "logits", keys, columns), axis=-1)
        y = d.node("Add", "mixed", y, d.node("MatMul", "mix", shares, y))
        y = define_norm(d, "second_norm", y, second_norm)
        hidden = d.node("Relu", "relu", expand.define(d, "expand", y))
        epsilons = {"epsilon": epsilon_of(norm), "second_epsilon": epsilon_of(second_norm)}
        y = d.node("Add", "residual", y, project.define(d, "project", hidden))
        return Group(KIND, epsilons, [x]), y

    return Match([x], expect_residual(project.output, mixed), define)
