"""What the patterns of both kinds of attention share: the way from the softmax outwards."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition
from tokenrt.graphs.nodes import LAYOUT_OPS, integers, producer
from tokenrt.plugins.matching import (
    PICKS,
    Linear,
    NearMissError,
    expect,
    expect_linear,
    next_node,
    scaled_source,
)

HEAD_WIDTHS = (16, 32, 64)


@dataclass(frozen=True)
class Heads:
    softmax: gs.Node
    queries: gs.Tensor
    keys: gs.Tensor
    scale: float

    @property
    def count(self) -> int:
        return int(self.softmax.inputs[0].shape[1])

    @property
    def mixing(self) -> gs.Node:
        return expect(next_node(self.softmax.outputs[0]), "MatMul", "what follows its softmax")

    @property
    def project(self) -> Linear:
        return expect_linear(next_node(self.mixing.outputs[0]), "what follows its heads")

    def require_width(self, width: int, made: list[float]) -> None:
        """`made` are the widths of its queries, keys and values."""
        if set(made) != {width} or width not in [self.count * each for each in HEAD_WIDTHS]:
            raise NearMissError("its heads are not 16, 32 or 64 wide, making up its width")

    def define(self, d: Definition, parts: list[gs.Tensor], width: int) -> gs.Variable:
        """From queries, keys and values as (batch, tokens, heads, head) through the projection."""
        orders = {"q": (1, 3), "k": (3, 1), "v": (1, 3)}
        queries, keys, values = (
            d.node("Transpose", f"{role}_by_head", part, perm=[0, 2, *order])
            for part, (role, order) in zip(parts, orders.items(), strict=True)
        )
        y = d.node("Softmax", "softmax", d.node("MatMul", "logits", queries, keys), axis=-1)
        y = d.node("Transpose", "by_token", d.node("MatMul", "mix", y, values), perm=[0, 2, 1, 3])
        shape = integers(0, self.softmax.inputs[0].shape[2], width)
        return self.project.define(d, "project", d.node("Reshape", "join", y, shape))


def heads_at(node: gs.Node) -> Heads | None:
    if node.op != "Softmax" or len(node.inputs[0].shape) != 4:
        return None
    logits, scale = scaled_source(node.inputs[0])
    if not (product := producer(logits, "MatMul")):
        return None
    (queries, query_scale), (keys, key_scale) = (
        scaled_source(each, LAYOUT_OPS | PICKS) for each in product.inputs
    )
    return Heads(node, queries, keys, scale * query_scale * key_scale)
