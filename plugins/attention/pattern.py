"""Finds self-attention from its softmax, and defines it with one QKV projection."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, integers, source
from tokenrt.plugins.attention import KIND
from tokenrt.plugins.matching import Match, define_norm, expect_norm, expect_residual
from tokenrt.plugins.matching.attention import heads_at


def match(node: gs.Node) -> Match | None:
    heads = heads_at(node)
    if not heads or node.inputs[0].shape[2] != node.inputs[0].shape[3]:
        return None
    norm = expect_norm(source(heads.inputs[1]), "what comes before it")
    x, count = norm.inputs[0], heads.count
    _, tokens, width = x.shape
    layers = heads.projections(norm.outputs[0], norm.outputs[0])
    weight = np.hstack([each.weight for each in layers])
    qkv = replace(layers[0], weight=weight, bias=np.hstack([each.bias for each in layers]))

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = qkv.define(d, "qkv", define_norm(d, "norm", x, norm))
        y = d.node("Reshape", "to_heads", y, integers(0, tokens, 3 * count, width // count))
        parts = [
            d.node("Slice", role, y, *map(integers, (at * count, (at + 1) * count, 2)))
            for at, role in enumerate("qkv")
        ]
        group = Group(KIND, {"heads": count, "epsilon": epsilon_of(norm)}, [x])
        return group, d.node("Add", "residual", x, heads.define(d, parts, width))

    return Match([x], expect_residual(heads.project.output, x), define)
