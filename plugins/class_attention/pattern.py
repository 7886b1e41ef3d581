"""Finds attention with one query from its softmax, and defines it."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, integers, source
from tokenrt.plugins.class_attention import KIND
from tokenrt.plugins.matching import (
    Match,
    NearMissError,
    define_norm,
    define_tokens,
    expect,
    expect_norm,
    next_node,
    picked_token,
)
from tokenrt.plugins.matching.attention import heads_at


def match(node: gs.Node) -> Match | None:
    heads = heads_at(node)
    if not heads or node.inputs[0].shape[2] != 1:
        return None
    norm, count = expect_norm(source(heads.inputs[1]), "what comes before it"), heads.count
    if not (picked := picked_token(heads.inputs[0])):
        raise NearMissError(
            "it makes a query for every token, and then picks one",
            "pick the token before the query's linear layer",
        )
    x, asker = norm.inputs[0], picked[1]
    width = x.shape[2]
    query, key, value = heads.projections(heads.inputs[0], norm.outputs[0])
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
        return group, d.node("Add", "residual", token, heads.define(d, parts, 1, width))

    return Match([x], output, define)
