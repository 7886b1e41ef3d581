"""Finds a softmax over a map's positions that pools that same map, and defines it.

A linear layer that makes the values moves after the pooling, since the shares sum to 1. One that
makes the keys folds into the filters. Either way it runs on a few tokens, not on the whole map.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import add_node, integers, is_constant, lengths, producer, source
from tokenrt.plugins.matching import Match, NearMissError, scaled_source, softmax_length
from tokenrt.plugins.matching.linear import Linear, linear_before
from tokenrt.plugins.matching.maps import (
    SURELY_POSITIONS,
    Operand,
    check_sizes,
    find_map,
    flatten,
    folded,
    make_map,
    operands,
    weighted_by,
)
from tokenrt.plugins.tokenizer import KIND


@dataclass(frozen=True)
class Logits:
    """How logits are made from the map `root`: by a layer, or by a product with earlier tokens."""

    root: gs.Tensor
    layer: Linear | None  # its bias is the same at every position, so the softmax drops it
    tokens: Operand | None = None
    scale: float = 1.0


def match(node: gs.Node) -> Match | None:
    if not (weighted := weighted_by(node)):
        return None
    pool, shares, pooled = weighted
    positions, tokens = shares.summed, shares.kept
    candidates = _ways_to_logits(node.inputs[0])
    found = [(way, layer) for x, layer in pooled.origins for way in candidates if way.root is x]
    if tokens >= positions and (not found or found[0][1] or tokens > SURELY_POSITIONS):
        return None  # it spreads tokens over a map, as a projector does
    if not found:
        if any(not way.tokens for way in candidates):
            raise NearMissError(
                "what it pools is not the map that its logits come from, or a linear layer of it",
                "pool that map, and apply the rest to the tokens",
            )
        return None
    logits, values = found[0]
    if softmax_length(node) != positions:
        raise NearMissError(
            "its softmax is over the tokens, not the map's positions", "take it over the positions"
        )
    channels = int(np.prod(lengths(logits.root))) // positions
    check_sizes(tokens, channels, shares.heads)
    before_values = linear_before(pooled.tensor) if values else None
    x = before_values[1] if before_values else pooled.tensor

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        graph, name = d.graph, d.name
        last = _has_channels_last(x, pooled, values)
        inputs = [find_map(x, channels) or make_map(graph, name, x, channels, last)]
        if logits.tokens:
            filters = logits.tokens.with_sum_axis(graph, f"{name}.filters", last=True)
            filters = folded(graph, f"{name}.scale", filters, logits.layer, logits.scale)
            inputs.append(filters)
        else:
            assert logits.layer
            filters = d.constant("filters", logits.layer.weight.T[None])
        rows = flatten(d, inputs[0], channels)
        y = d.node("Softmax", "softmax", d.node("MatMul", "logits", filters, rows), axis=-1)
        y = d.node("MatMul", "pool", y, d.node("Transpose", "columns", rows, perm=[0, 2, 1]))
        y = values.moved_to(graph, y, values.name) if values else y
        return Group(KIND, {"tokens": tokens}, inputs), _laid_out_as(pool, pooled, d, y)

    earlier = [logits.tokens.tensor] if logits.tokens else []
    return Match([logits.root, *earlier], pool.outputs[0], define)


def _ways_to_logits(tensor: gs.Tensor) -> list[Logits]:
    if first := linear_before(tensor):
        layer, x = first
        ways = [Logits(source(x), layer)]
        if (keys := linear_before(x)) and keys[0].weight.shape[1] == len(layer.weight):
            merged = replace(layer, weight=keys[0].weight @ layer.weight)
            ways.append(Logits(source(keys[1]), merged))
        return ways
    tensor, scale = scaled_source(tensor)
    if not (product := producer(tensor, "MatMul")) or any(map(is_constant, product.inputs)):
        return []
    sides = operands(product)
    return [
        Logits(root, layer, other, scale)
        for side, other in zip(sides, sides[::-1], strict=True)
        for root, layer in side.origins
        if not any(root is each for each, _ in other.origins)  # that would be self-attention
    ]


def _has_channels_last(x: gs.Tensor, pooled: Operand, values: Linear | None) -> bool:
    if not values:
        return not pooled.is_left
    layer = next(each for each in x.outputs if each.name == values.name)
    return bool(layer.op == "MatMul" and layer.inputs[0] is x)


def _laid_out_as(pool: gs.Node, pooled: Operand, d: Definition, y: gs.Tensor) -> gs.Tensor:
    """Rearrange `y`, (batch, tokens, width), into the layout of the MatMul that it replaces."""
    shape = lengths(pool.outputs[0])[1:]
    if pooled.is_left:
        y = add_node(d.graph, "Transpose", f"{d.name}.tokens_last", [y], perm=[0, 2, 1])
    if len(shape) == 2:
        return y
    split = shape if pooled.is_left else (shape[1], shape[0], shape[2])
    y = add_node(d.graph, "Reshape", f"{d.name}.heads", [y, integers(0, *split)])
    order = [0, 1, 2, 3] if pooled.is_left else [0, 2, 1, 3]
    return add_node(d.graph, "Transpose", f"{d.name}.by_head", [y], perm=order)
