"""Finds self-attention with one QKV projection from its softmax, and defines it."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, integers
from tokenrt.plugins.attention import KIND
from tokenrt.plugins.attention_matching import heads_at
from tokenrt.plugins.matching import Match, define_norm, expect_norm, expect_residual, linear_before


def match(node: gs.Node) -> Match | None:
    heads = heads_at(node)
    if not heads or heads.queries is not heads.keys or not (first := linear_before(heads.keys)):
        return None
    qkv, norm = first[0], expect_norm(first[1], "what comes before it")
    x, count = norm.inputs[0], heads.count
    _, tokens, width = x.shape
    heads.require_width(width, [len(qkv.bias) / 3])
    gain = np.repeat([heads.scale, 1, 1], width)
    qkv = replace(qkv, weight=qkv.weight * gain, bias=qkv.bias * gain)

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
