"""Finds multi-head attention around a softmax, for the Attention and ClassAttention patterns."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition
from tokenrt.graphs.nodes import LAYOUT_OPS, integers, producer, source
from tokenrt.plugins.matching import PICKS, NearMissError, next_node, scaled_source
from tokenrt.plugins.matching.linear import Linear, expect_linear, linear_before, measure_linear

HEAD_WIDTHS = (16, 32, 64)
# The transposes that bring the queries, keys and values to (batch, tokens, heads, head width).
TO_ROWS = ((0, 2, 1, 3), (0, 3, 1, 2), (0, 2, 1, 3))


@dataclass(frozen=True)
class Heads:
    """Attention as it was found. Each list has an entry for the queries, keys and values."""

    softmax: gs.Node
    scale: float
    mixed: gs.Tensor  # the softmax times the values
    tensors: list[gs.Tensor]  # as the two MatMuls read them
    layers: list[Linear]
    inputs: list[gs.Tensor]  # the layers' inputs

    @property
    def count(self) -> int:
        return int(self.softmax.inputs[0].shape[1])

    @property
    def project(self) -> Linear:
        return expect_linear(next_node(self.mixed), "what follows its heads")

    def projections(self, query_input: gs.Tensor, key_input: gs.Tensor) -> list[Linear]:
        """The query, key and value layers for all heads, with the scale folded into the query's."""
        width, made = key_input.shape[2], list[Linear]()
        heads = {each.shape[order[3]] for each, order in zip(self.tensors, TO_ROWS, strict=True)}
        if heads not in [{each} for each in HEAD_WIDTHS if each * self.count == width]:
            raise NearMissError(
                f"it has {self.count} heads {max(heads)} wide, on tokens {width} wide",
                "use heads 16, 32 or 64 wide that add up to the tokens' width",
            )
        for at, x in enumerate((query_input, key_input, key_input)):
            # A layer's stored ranges are for its input, so one with a new input gets a new name.
            layer = self.layers[at]
            name = layer.name if len(layer.weight) == width else f"{layer.name}.all_heads"
            name = f"{name}.{at}" if any(each.name == name for each in made) else name
            made.append(measure_linear(name, x, self.tensors[at], TO_ROWS[at]))
        return [made[0].times(self.scale), *made[1:]]

    def define(
        self, d: Definition, parts: list[gs.Tensor], queries: int, width: int
    ) -> gs.Variable:
        """Attention and its projection. `parts` are Q, K and V as (batch, tokens, heads, head)."""
        orders = {"q": (1, 3), "k": (3, 1), "v": (1, 3)}
        q, k, v = (
            d.node("Transpose", f"{role}_by_head", part, perm=[0, 2, *order])
            for part, (role, order) in zip(parts, orders.items(), strict=True)
        )
        y = d.node("Softmax", "softmax", d.node("MatMul", "logits", q, k), axis=-1)
        y = d.node("Transpose", "by_token", d.node("MatMul", "mix", y, v), perm=[0, 2, 1, 3])
        shape = integers(0, queries, width)
        return self.project.define(d, "project", d.node("Reshape", "join", y, shape))


def heads_at(node: gs.Node) -> Heads | None:
    """Attention whose queries, keys and values are all made from the same tokens."""
    if node.op != "Softmax" or len(node.inputs[0].shape) != 4:
        return None
    logits, scale = scaled_source(node.inputs[0])
    product, mixing = producer(logits, "MatMul"), next_node(node.outputs[0])
    if not product or not mixing or mixing.op != "MatMul":
        return None
    tensors = [*product.inputs, mixing.inputs[1]]
    found = [
        layer
        for each in tensors
        if len(each.shape) == 4 and (layer := linear_before(each, LAYOUT_OPS | PICKS))
    ]
    if len(found) < 3 or len({id(source(x, LAYOUT_OPS | PICKS)) for _, x in found}) > 1:
        return None
    layers, inputs = [layer for layer, _ in found], [x for _, x in found]
    return Heads(node, scale, mixing.outputs[0], tensors, layers, inputs)
