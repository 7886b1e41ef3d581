"""What the tokenizer's and the projector's patterns share: maps, and products with tokens."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition
from tokenrt.graphs.nodes import LAYOUT_OPS, add_node, integers, lengths, producer, source
from tokenrt.plugins.matching import NearMissError, next_node, require_multiple
from tokenrt.plugins.matching.linear import Linear, linear_before

MOST_TOKENS = 16
SURELY_POSITIONS = 64  # a softmax's longer axis is a map's positions if it is longer than this


@dataclass(frozen=True)
class Operand:
    """One side of a MatMul: (batch, rows, columns), or with heads after the batch."""

    tensor: gs.Tensor
    is_left: bool

    @property
    def heads(self) -> int:
        return int(np.prod(lengths(self.tensor)[1:-2]))

    @property
    def summed(self) -> int:
        """The length of the axis that the product sums over."""
        return lengths(self.tensor)[-1 if self.is_left else -2]

    @property
    def kept(self) -> int:
        """The length of the matrix's other axis, which the product's result keeps."""
        return lengths(self.tensor)[-2 if self.is_left else -1]

    @property
    def origins(self) -> list[tuple[gs.Tensor, Linear | None]]:
        """The tensor that this is a view of. If a linear layer made it, also that layer's input."""
        origins: list[tuple[gs.Tensor, Linear | None]] = [(source(self.tensor), None)]
        if found := linear_before(self.tensor):
            layer, x = found
            origins.append((source(x), layer))
        return origins

    def with_sum_axis(self, graph: gs.Graph, name: str, last: bool) -> gs.Tensor:
        """The operand in three axes, with the summed axis last if `last`, or else second."""
        x = self.tensor
        if len(x.shape) > 3:
            x = add_node(graph, "Reshape", f"{name}.one_head", [x, integers(0, *x.shape[-2:])])
        if self.is_left == last:
            return x
        return add_node(graph, "Transpose", name, [x], perm=[0, 2, 1])


def operands(product: gs.Node) -> list[Operand]:
    return [Operand(tensor, at == 0) for at, tensor in enumerate(product.inputs)]


def weighted_by(softmax: gs.Node) -> tuple[gs.Node, Operand, Operand] | None:
    """The MatMul that a softmax feeds, its operand that is the softmax, and its other operand."""
    product = next_node(softmax.outputs[0]) if softmax.op == "Softmax" else None
    if product is None or product.op != "MatMul":
        return None
    shares, other = sorted(
        operands(product), key=lambda x: producer(source(x.tensor)) is not softmax
    )
    fits = all(len(each.shape) in (3, 4) and each.inputs for each in product.inputs)
    return (product, shares, other) if fits else None


def find_map(tensor: gs.Tensor, channels: int) -> gs.Tensor | None:
    """The (batch, channels, height, width) tensor that this one is a view of."""
    found = None
    while True:
        if len(tensor.shape) == 4 and tensor.shape[1] == channels:
            found = tensor
        if not (node := producer(tensor, *LAYOUT_OPS)):
            return found
        tensor = node.inputs[0]


def make_map(graph: gs.Graph, name: str, flat: gs.Tensor, channels: int, last: bool) -> gs.Variable:
    """A flat map, or one with its channels `last`, as (batch, channels, positions, 1)."""
    positions = int(np.prod(lengths(flat))) // channels
    if last:
        if len(flat.shape) != 3:
            flat = add_node(graph, "Reshape", f"{name}.rows", [flat, integers(0, -1, channels)])
        flat = add_node(graph, "Transpose", f"{name}.channels_first", [flat], perm=[0, 2, 1])
    return add_node(graph, "Reshape", f"{name}.map", [flat, integers(0, channels, positions, 1)])


def flatten(definition: Definition, features: gs.Tensor, channels: int) -> gs.Variable:
    """(batch, channels, positions)"""
    return definition.node("Reshape", "rows", features, integers(0, channels, -1))


def folded(
    graph: gs.Graph, name: str, tokens: gs.Tensor, layer: Linear | None, scale: float
) -> gs.Tensor:
    """Fold `layer` and `scale` into the tokens, so that the layer need not run on the map.

    `result @ map^T` equals `scale * tokens @ layer(map)^T`, apart from the layer's bias.
    """
    if layer:
        weight = (layer.weight.T * scale).astype(np.float32)
        return add_node(graph, "MatMul", f"{layer.name}.folded", [tokens, weight])
    return tokens if scale == 1 else add_node(graph, "Mul", name, [tokens, np.float32(scale)])


def check_sizes(tokens: int, channels: int, heads: int) -> None:
    if heads > 1:
        raise NearMissError(f"it has {heads} heads, each with its own softmax", "use one head")
    if tokens > MOST_TOKENS:
        raise NearMissError(f"it has {tokens} tokens", f"use at most {MOST_TOKENS}")
    require_multiple(channels, 16, "its channel count")
