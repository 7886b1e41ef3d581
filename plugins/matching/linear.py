"""Linear layers, however they are written: as a MatMul from either side, or as a convolution."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.backends.cpu import open_session
from tokenrt.graphs.groups import Definition
from tokenrt.graphs.nodes import (
    LAYOUT_OPS,
    add_node,
    affine,
    is_constant,
    lengths,
    nodes_between,
    producer,
    source,
)
from tokenrt.graphs.protos import to_model
from tokenrt.plugins.matching import NearMissError, next_node
from tokenrt.plugins.planning import tiles

HUGE = 2.0**60  # a weight times this is so large that adding a bias does not change it in FP32


@dataclass(frozen=True)
class Linear:
    """A linear layer, with the per-channel affine ops after it folded in."""

    name: str
    weight: np.ndarray  # (inputs, outputs)
    bias: np.ndarray
    output: gs.Tensor

    def define(self, definition: Definition, role: str, x: gs.Tensor) -> gs.Variable:
        weight = definition.constant(f"{role}.weight", self.weight)
        x = definition.node("MatMul", role, x, weight, layer=self.name)
        bias = definition.constant(f"{role}.bias", self.bias)
        return definition.node("Add", f"{role}.add", x, bias)

    def times(self, factor: float | np.ndarray) -> "Linear":
        return replace(self, weight=self.weight * factor, bias=self.bias * factor)

    def moved_to(self, graph: gs.Graph, x: gs.Tensor, name: str) -> gs.Variable:
        """Apply the layer to `x`, which is (batch, rows, inputs), outside any fused op."""
        y = add_node(graph, "MatMul", f"{name}.moved", [x, self.weight.astype(np.float32)])
        y.inputs[0].name = name
        if not self.bias.any():
            return y
        return add_node(graph, "Add", f"{name}.moved.add", [y, self.bias.astype(np.float32)])


def as_linear(node: gs.Node | None) -> Linear | None:
    """A MatMul with a constant, or a convolution as (taps * a group's inputs, outputs)."""
    if node is None or node.op not in ("MatMul", "Conv"):
        return None
    constants = [each.values for each in node.inputs if is_constant(each)]
    if len(constants) != len(node.inputs) - 1:
        return None
    weight = constants[0]
    if node.op == "Conv":
        weight = weight.reshape(len(weight), -1).T
    elif weight.ndim < 2 or weight.size != np.prod(weight.shape[-2:]):
        return None
    else:
        weight = weight.reshape(weight.shape[-2:])
        weight = weight.T if is_constant(node.inputs[0]) else weight
    bias = constants[1] if len(constants) > 1 else np.zeros(weight.shape[1])
    linear = Linear(node.name, weight, bias, node.outputs[0])
    while (after := next_node(linear.output)) and (step := affine(after)):
        _, gain, shift = step
        if not {len(gain), len(shift)} <= {1, len(bias)}:
            break
        weight, bias = linear.weight * gain, linear.bias * gain + shift
        linear = replace(linear, weight=weight, bias=bias, output=after.outputs[0])
    return linear


def as_pointwise(node: gs.Node | None) -> Linear | None:
    """A layer that treats each position alone. A grouped one gets zeros between its groups."""
    linear = as_linear(node)
    if node is None or linear is None or node.op != "Conv":
        return linear
    spread = {*node.inputs[1].shape[2:], *node.attrs.get("strides", ())}
    if spread != {1} or any(node.attrs.get("pads", ())):
        return None
    if (groups := node.attrs.get("group", 1)) == 1:
        return linear
    inputs, outputs = linear.weight.shape
    blocks = np.kron(np.eye(groups, dtype=np.float32), np.ones((inputs, outputs // groups), bool))
    return replace(linear, weight=np.tile(linear.weight, (groups, 1)) * blocks)


def linear_before(
    tensor: gs.Tensor, through: set[str] = LAYOUT_OPS
) -> tuple[Linear, gs.Tensor] | None:
    """The per-token linear layer that `tensor` comes from, and that layer's input."""
    node = producer(source(tensor, through))
    while step := affine(node):
        node = producer(source(step[0], through))
    if node is None or not (linear := as_pointwise(node)):
        return None
    return linear, next(each for each in node.inputs if not is_constant(each))


def expect_linear(node: gs.Node | None, where: str) -> Linear:
    if not (linear := as_pointwise(node)):
        found = node.op if node else "nothing"
        raise NearMissError(f"{where} is {found}, not a linear layer", "put a linear layer there")
    return linear


def measure_linear(name: str, x: gs.Tensor, y: gs.Tensor, to_rows: tuple[int, ...]) -> Linear:
    """The layer that takes each token of `x` to its row of `y`, transposed by `to_rows`.

    The weights are measured by running the nodes from `x` to `y` on scaled unit vectors, and the
    bias on a row of zeros. It therefore does not matter how the graph splits its heads.
    """
    nodes, shape = nodes_between([x], y), lengths(x)
    tokens, width = shape[0] * shape[1], shape[2]
    session = open_session(to_model(nodes, [x], [gs.Variable(y.name)]), optimise=False)
    units = np.eye(tiles(1 + width, tokens) * tokens, width, -1, np.float32) * np.float32(HUGE)
    runs = [session.run(None, {x.name: each})[0] for each in units.reshape(-1, *shape)]
    rows = np.concatenate(runs).transpose(to_rows).reshape(len(units), -1)
    return Linear(name, (rows[1 : 1 + width] - rows[0]) / np.float32(HUGE), rows[0], y)
