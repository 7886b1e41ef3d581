"""Helpers for the patterns that find fused ops in a graph.

Patterns step over layout changes without reading them, and assume the usual axes. That is safe
because `fusion.fuse` runs every match beside its replacement before it accepts it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import (
    LAYOUT_OPS,
    constant_operand,
    epsilon_of,
    integers,
    is_constant,
    lengths,
    producer,
    source,
)

PICKS = {"Slice", "Split", "Gather"}  # the ops that take a part of a tensor


class NearMissError(Exception):
    """Why something that looks like a fused op is not one, and what would make it one."""

    def __init__(self, cause: str, remedy: str = "write it as docs/plugins.md defines it") -> None:
        super().__init__(cause)
        self.remedy = remedy


class FarMissError(NearMissError):
    """A miss that a later pattern may explain better."""


@dataclass(frozen=True)
class Match:
    sources: list[gs.Tensor]  # where the matched subgraph starts
    output: gs.Tensor
    define: Callable[[Definition], tuple[Group, gs.Tensor]]


def define_norm(
    definition: Definition, role: str, x: gs.Tensor, norm: gs.Node, times: float = 1
) -> gs.Variable:
    gain = norm.inputs[1].values
    shift = norm.inputs[2].values if len(norm.inputs) > 2 else np.zeros_like(gain)
    parts = {"gain": gain * times, "shift": shift * times}
    constants = (definition.constant(f"{role}.{name}", each) for name, each in parts.items())
    return definition.node(
        "LayerNormalization", role, x, *constants, axis=-1, epsilon=epsilon_of(norm)
    )


def define_tokens(
    definition: Definition, role: str, x: gs.Tensor, first: int, count: int = 1
) -> gs.Variable:
    return definition.node("Slice", role, x, *map(integers, (first, first + count, 1)))


def picked_token(tensor: gs.Tensor) -> tuple[gs.Tensor, int] | None:
    """(x, index), if `tensor` is one token of a (batch, tokens, width) tensor `x`."""
    node = producer(tensor := source(tensor), *PICKS)
    if node is None or not all(map(is_constant, node.inputs[1:])):
        return None
    x = node.inputs[0]
    if len(x.shape) != 3 or lengths(tensor)[1:] not in ([1, x.shape[2]], [x.shape[2]]):
        return None
    if node.op == "Split":
        earlier = takewhile(lambda each: each is not tensor, node.outputs)
        return x, sum(each.shape[1] for each in earlier)
    return x, int(node.inputs[1].values.ravel()[0]) % x.shape[1]


def scaled_source(tensor: gs.Tensor, through: set[str] = LAYOUT_OPS) -> tuple[gs.Tensor, float]:
    """As `source`, but it also steps over scalar factors, and returns their product too."""
    tensor = source(tensor, through)
    operand = constant_operand(node) if (node := producer(tensor, "Mul")) else None
    if operand is None or operand[1].size != 1:
        return tensor, 1.0
    tensor, scale = scaled_source(operand[0], through)
    return tensor, scale * operand[1].item()


def next_node(tensor: gs.Tensor) -> gs.Node | None:
    """The first node after `tensor` that computes something."""
    while tensor.outputs and tensor.outputs[0].op in LAYOUT_OPS:
        tensor = tensor.outputs[0].outputs[0]
    return tensor.outputs[0] if tensor.outputs else None


def expect(node: gs.Node | None, op: str, where: str) -> gs.Node:
    if node is None or node.op != op:
        found = node.op if node else "nothing"
        raise NearMissError(f"{where} is {found}, not {op}", f"use {op} there")
    if node.attrs.get("approximate", "none") != "none":
        raise NearMissError(f"{where} is the tanh GELU", "use the exact GELU")
    return node


def expect_norm(tensor: gs.Tensor, where: str) -> gs.Node:
    norm = expect(producer(tensor), "LayerNormalization", where)
    if len(norm.inputs[0].shape) != 3 or not all(map(is_constant, norm.inputs[1:])):
        raise NearMissError(
            f"{where} is not a LayerNorm of (batch, tokens, width)",
            "normalise each token, with the batch first",
        )
    require_multiple(norm.inputs[0].shape[-1], 32, "its width")
    return norm


def expect_residual(tensor: gs.Tensor, x: gs.Tensor) -> gs.Tensor:
    add = expect(next_node(tensor), "Add", "what follows it")
    if not any(each is x for each in add.inputs):
        raise NearMissError("its result is not added to its input", "add the residual connection")
    return add.outputs[0]


def require_multiple(length: int, step: int, what: str) -> None:
    if length % step:
        raise NearMissError(f"{what} is {length}", f"make it a multiple of {step}")


def softmax_length(softmax: gs.Node) -> int:
    return lengths(softmax.inputs[0])[softmax.attrs.get("axis", -1)]
