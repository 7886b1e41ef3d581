"""What the tokenizer's and the projector's patterns share: maps, and products with tokens."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition
from tokenrt.graphs.nodes import LAYOUT_OPS, add_node, integers, lengths, producer, source
from tokenrt.plugins.matching import NearMissError, next_node, require_multiple

MOST_TOKENS = 16


@dataclass(frozen=True)
class Operand:
    """One side of a MatMul."""

    tensor: gs.Tensor
    is_left: bool

    def with_sum_axis(self, graph: gs.Graph, name: str, last: bool) -> gs.Tensor:
        """With the axis that the product sums over last, or else next to last."""
        if self.is_left == last:
            return self.tensor
        return add_node(graph, "Transpose", name, [self.tensor], perm=[0, 2, 1])


def operands(product: gs.Node) -> list[Operand]:
    return [Operand(tensor, at == 0) for at, tensor in enumerate(product.inputs)]


def weighted_by(softmax: gs.Node) -> tuple[gs.Node, Operand] | None:
    """The product that a softmax feeds, and its other side."""
    product = next_node(softmax.outputs[0])
    if product is None or product.op != "MatMul" or len(product.outputs[0].shape) != 3:
        return None
    others = [each for each in operands(product) if source(each.tensor) is not softmax.outputs[0]]
    return (product, others[0]) if len(others) == 1 and len(others[0].tensor.shape) == 3 else None


def find_map(tensor: gs.Tensor, channels: int) -> gs.Tensor | None:
    """The (batch, channels, height, width) tensor that this one is a view of."""
    found = None
    while True:
        if len(tensor.shape) == 4 and tensor.shape[1] == channels:
            found = tensor
        if not (node := producer(tensor, *LAYOUT_OPS)):
            return found
        tensor = node.inputs[0]


def make_map(graph: gs.Graph, name: str, flat: gs.Tensor, channels_last: bool) -> gs.Variable:
    """For networks that keep their map flat: the same values, as one column."""
    shape = lengths(flat)[1:]
    if channels_last:
        flat = add_node(graph, "Transpose", f"{name}.channels_first", [flat], perm=[0, 2, 1])
        shape.reverse()
    return add_node(graph, "Reshape", f"{name}.map", [flat, integers(0, *shape, 1)])


def flatten(definition: Definition, features: gs.Tensor, channels: int) -> gs.Variable:
    """(batch, channels, positions)"""
    return definition.node("Reshape", "rows", features, integers(0, channels, -1))


def scaled(graph: gs.Graph, name: str, tensor: gs.Tensor, scale: float) -> gs.Tensor:
    return tensor if scale == 1 else add_node(graph, "Mul", name, [tensor, np.float32(scale)])


def check_sizes(tokens: int, channels: int) -> None:
    if tokens > MOST_TOKENS:
        raise NearMissError(f"it has {tokens} tokens, and the kernels take {MOST_TOKENS}")
    require_multiple(channels, 16, "its channel count")
