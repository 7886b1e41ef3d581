"""Walking a graph by its structure.

Patterns step over layout changes without reading them, and assume the usual axes. That is safe
because `rewrite` runs every match beside its replacement before it accepts it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import (
    LAYOUT_OPS,
    affine,
    constant_operand,
    epsilon_of,
    integers,
    is_constant,
    lengths,
    producer,
    source,
)

PICKS = {"Slice", "Split", "Gather"}


class NearMissError(Exception):
    """Why something that looks like a fused op is not one."""


@dataclass(frozen=True)
class Match:
    sources: list[gs.Tensor]  # where the matched subgraph starts
    output: gs.Tensor
    define: Callable[[Definition], tuple[Group, gs.Tensor]]


@dataclass(frozen=True)
class Linear:
    """A linear layer, with the per-channel affine ops after it folded in."""

    name: str
    weight: np.ndarray  # (..., outputs)
    bias: np.ndarray
    output: gs.Tensor

    def define(self, definition: Definition, role: str, x: gs.Tensor) -> gs.Variable:
        weight = definition.constant(f"{role}.weight", self.weight)
        x = definition.node("MatMul", role, x, weight, layer=self.name)
        return definition.node(
            "Add", f"{role}.add", x, definition.constant(f"{role}.bias", self.bias)
        )


def define_norm(definition: Definition, role: str, x: gs.Tensor, norm: gs.Node) -> gs.Variable:
    gain = norm.inputs[1].values
    shift = norm.inputs[2].values if len(norm.inputs) > 2 else np.zeros_like(gain)
    parts = (definition.constant(f"{role}.{n}", v) for n, v in (("gain", gain), ("shift", shift)))
    return definition.node("LayerNormalization", role, x, *parts, axis=-1, epsilon=epsilon_of(norm))


def define_tokens(
    definition: Definition, role: str, x: gs.Tensor, first: int, count: int = 1
) -> gs.Variable:
    return definition.node("Slice", role, x, *map(integers, (first, first + count, 1)))


def picked_token(tensor: gs.Tensor) -> tuple[gs.Tensor, int] | None:
    """For `x[:, at : at + 1]`, that (batch, tokens, width) `x` and `at`."""
    node = producer(tensor, "Slice")
    if node is None or len(node.inputs) < 4 or not all(map(is_constant, node.inputs[1:])):
        return None
    x = node.inputs[0]
    if len(x.shape) != 3 or tensor.shape[1] != 1 or node.inputs[3].values.tolist() != [1]:
        return None
    return x, int(node.inputs[1].values[0]) % x.shape[1]


def scaled_source(tensor: gs.Tensor, through: set[str] = LAYOUT_OPS) -> tuple[gs.Tensor, float]:
    """As `source`, also stepping over scalar factors, whose product it gives."""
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
        raise NearMissError(f"{where} is {node.op if node else 'nothing'}, not {op}")
    if node.attrs.get("approximate", "none") != "none":
        raise NearMissError(f"{where} is the tanh GELU, not the exact one")
    return node


def expect_norm(tensor: gs.Tensor, where: str) -> gs.Node:
    norm = expect(producer(tensor), "LayerNormalization", where)
    if len(norm.inputs[0].shape) != 3 or not all(map(is_constant, norm.inputs[1:])):
        raise NearMissError(f"{where} is not a LayerNorm of (batch, tokens, width)")
    require_multiple(norm.inputs[0].shape[-1], 32, "its width")
    return norm


def expect_residual(tensor: gs.Tensor, x: gs.Tensor) -> gs.Tensor:
    add = expect(next_node(tensor), "Add", "what follows it")
    if not any(each is x for each in add.inputs):
        raise NearMissError("its result is not added to its input")
    return add.outputs[0]


def require_multiple(length: int, step: int, what: str) -> None:
    if length % step:
        raise NearMissError(f"{what}, {length}, is no multiple of {step}")


def as_linear(node: gs.Node | None) -> Linear | None:
    """A MatMul by a constant or a convolution, as (taps * inputs, outputs)."""
    if (
        node is None
        or node.op not in ("MatMul", "Conv")
        or not all(map(is_constant, node.inputs[1:]))
    ):
        return None
    weight = node.inputs[1].values
    if node.op == "Conv":
        weight = weight.reshape(len(weight), -1).T
    elif weight.ndim != 2:
        return None
    bias = node.inputs[2].values if len(node.inputs) > 2 else np.zeros(weight.shape[1])
    linear = Linear(node.name, weight, bias, node.outputs[0])
    while (after := next_node(linear.output)) and (step := affine(after)):
        _, gain, shift = step
        if not {len(gain), len(shift)} <= {1, len(bias)}:
            break
        weight, bias = linear.weight * gain, linear.bias * gain + shift
        linear = replace(linear, weight=weight, bias=bias, output=after.outputs[0])
    return linear


def is_pointwise(node: gs.Node) -> bool:
    if node.op != "Conv":
        return True
    spread = (*node.inputs[1].shape[2:], *node.attrs.get("strides", ()), node.attrs.get("group", 1))
    return set(spread) == {1} and not any(node.attrs.get("pads", ()))


def linear_before(
    tensor: gs.Tensor, through: set[str] = LAYOUT_OPS
) -> tuple[Linear, gs.Tensor] | None:
    """The per-token linear layer that `tensor` comes from, and that layer's input."""
    node = producer(source(tensor, through))
    while step := affine(node):
        node = producer(source(step[0], through))
    linear = as_linear(node)
    return (linear, node.inputs[0]) if node and linear and is_pointwise(node) else None


def expect_linear(node: gs.Node | None, where: str) -> Linear:
    linear = as_linear(node)
    if node is None or linear is None or not is_pointwise(node):
        raise NearMissError(f"{where} is {node.op if node else 'nothing'}, not a linear layer")
    return linear


def softmax_length(softmax: gs.Node) -> int:
    return lengths(softmax.inputs[0])[softmax.attrs.get("axis", -1)]
