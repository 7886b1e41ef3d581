"""Finds attention with one query and three projections from its softmax, and defines it."""

from dataclasses import replace

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, integers
from tokenrt.plugins.attention_matching import heads_at
from tokenrt.plugins.class_attention import KIND
from tokenrt.plugins.matching import (
    Match,
    define_norm,
    define_tokens,
    expect,
    expect_norm,
    linear_before,
    next_node,
    picked_token,
)


def match(node: gs.Node) -> Match | None:
    heads = heads_at(node)
    if not heads or heads.queries is heads.keys or node.inputs[0].shape[2] != 1:
        return None
    tensors = (heads.queries, heads.keys, heads.mixing.inputs[1])
    found = [layer for tensor in tensors if (layer := linear_before(tensor))]
    if len(found) != 3 or not (picked := picked_token(found[0][1])):
        return None
    (query, _), (key, _), (value, _) = found
    norm, asker = expect_norm(picked[0], "what comes before it"), picked[1]
    x, count = norm.inputs[0], heads.count
    width = x.shape[2]
    heads.require_width(width, [len(each.bias) for each in (query, key, value)])
    query = replace(query, weight=query.weight * heads.scale, bias=query.bias * heads.scale)
    output = expect(next_node(heads.project.output), "Add", "what follows it").outputs[0]

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = define_norm(d, "norm", x, norm)
        layers = {
            "query": query.define(d, "query", define_tokens(d, "asker", y, asker)),
            "key": key.define(d, "key", y),
            "value": value.define(d, "value", y),
        }
        shape = integers(0, 0, count, width // count)
        parts = [d.node("Reshape", f"{role}_heads", each, shape) for role, each in layers.items()]
        group = Group(KIND, {"heads": count, "asker": asker, "epsilon": epsilon_of(norm)}, [x])
        token = define_tokens(d, "token", x, asker)
        return group, d.node("Add", "residual", token, heads.define(d, parts, width))

    return Match([x], output, define)
