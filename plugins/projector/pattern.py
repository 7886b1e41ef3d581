"""Finds a softmax over tokens whose mix is added to a map, and defines it.

W_Q folds into the keys, and a linear layer or a gain after the mix into the values.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import add_node, affine, integers, is_constant, lengths, producer, source
from tokenrt.plugins.matching import Match, NearMissError, next_node, scaled_source, softmax_length
from tokenrt.plugins.matching.linear import Linear, as_pointwise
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
from tokenrt.plugins.projector import KIND

Gain = tuple[np.ndarray, np.ndarray]  # a factor and a shift for each channel


@dataclass(frozen=True)
class Residual:
    """What follows the mix: `output = features + gains(layer(mix))`."""

    features: gs.Tensor
    output: gs.Tensor
    layer: Linear | None
    gains: list[Gain]


@dataclass(frozen=True)
class Projector:
    """The parts of a projector that was found in the graph."""

    residual: Residual
    keys: Operand
    values: Operand
    query: Linear | None  # the layer that makes the queries from the map
    scale: float  # of the logits
    channels: int


def match(node: gs.Node) -> Match | None:
    if not (weighted := weighted_by(node)):
        return None
    mix, shares, values = weighted
    logits, scale = scaled_source(node.inputs[0])
    product, residual = producer(logits, "MatMul"), _after_the_mix(mix)
    if not product or not residual:
        return None
    sides, root = operands(product), source(residual.features)
    found = _keys_and_query(sides, root)
    if _is_another_block(sides, shares, residual.features, has_queries=bool(found)):
        return None
    if not found:
        raise NearMissError(
            "it is added to another map than its queries are made from",
            "make the queries from the map that it is added to",
        )
    if softmax_length(node) != shares.summed:
        raise NearMissError(
            "its softmax is over the map's positions, not the tokens", "take it over the tokens"
        )
    keys, query = found
    channels = int(np.prod(lengths(residual.features))) // shares.kept
    check_sizes(shares.summed, channels, shares.heads)
    if is_constant(keys.tensor) and (not query or residual.features.shape[0] != 1):
        raise NearMissError("its keys are the same for every image", "make them from tokens")
    projector = Projector(residual, keys, values, query, scale, channels)
    return Match([root, keys.tensor, values.tensor], residual.output, partial(_define, projector))


def _keys_and_query(sides: list[Operand], root: gs.Tensor) -> tuple[Operand, Linear | None] | None:
    """One side of the logits' product is made from the map, so the other is the keys."""
    for queries, keys in (sides, sides[::-1]):
        for origin, layer in queries.origins:
            if origin is root:
                return keys, layer
    return None


def _is_another_block(
    sides: list[Operand], shares: Operand, features: gs.Tensor, has_queries: bool
) -> bool:
    """Attention and tokenizers also mix by a softmax. They are not near misses."""
    left, right = ([origin for origin, _ in side.origins] for side in sides)
    if any(one is other for one in left for other in right):
        return True  # self-attention
    tokens, positions = shares.summed, shares.kept
    if tokens >= positions and (not has_queries or tokens > SURELY_POSITIONS):
        return True  # it pools a map, as a tokenizer does
    # A transformer's attention with fewer keys than queries makes its queries from a LayerNorm.
    norms = (producer(origin, "LayerNormalization") for origin in (*left, *right))
    return not has_queries and any(norm and norm.inputs[0] is features for norm in norms)


def _define(found: Projector, d: Definition) -> tuple[Group, gs.Tensor]:
    graph, name, channels, given = d.graph, d.name, found.channels, found.residual.features
    own_map, channels_last = find_map(given, channels), _has_channels_last(found)
    plain_keys = found.keys.with_sum_axis(graph, f"{name}.keys", last=True)
    features = own_map or make_map(graph, name, given, channels, channels_last)
    keys = folded(graph, f"{name}.scale", plain_keys, found.query, found.scale)
    bias = None
    if found.query and found.query.bias.any():
        column = (found.query.bias[:, None] * found.scale).astype(np.float32)
        bias = add_node(graph, "MatMul", f"{found.query.name}.folded_bias", [plain_keys, column])
    values = _folded_values(found, d)

    y = d.node("MatMul", "logits", keys, flatten(d, features, channels))
    if bias is not None:
        y = d.node("Add", "biased", y, bias)
    by_channel = d.node("Transpose", "values_by_channel", values, perm=[0, 2, 1])
    y = d.node("MatMul", "mix", by_channel, d.node("Softmax", "softmax", y, axis=1))
    shape = lengths(own_map)[1:] if own_map else (channels, -1, 1)
    y = d.node("Add", "residual", features, d.node("Reshape", "to_map", y, integers(0, *shape)))
    inputs = [features, keys, values] if bias is None else [features, keys, values, bias]
    return Group(KIND, {}, inputs), _laid_out_as_given(found, d, y)


def _has_channels_last(found: Projector) -> bool:
    shape = lengths(found.residual.features)[1:]
    if shape[-1] != found.channels:
        return False
    # Where both axes have that length, the side that the values are on tells them apart.
    return shape[0] != found.channels or (len(shape) == 2 and not found.values.is_left)


def _folded_values(found: Projector, d: Definition) -> gs.Tensor:
    """The shares sum to 1, so a layer or a gain after the mix can be applied to the values."""
    graph, name, layer = d.graph, d.name, found.residual.layer
    values = found.values.with_sum_axis(graph, f"{name}.values", last=False)
    if layer:
        values = layer.moved_to(graph, values, f"{layer.name}.folded")
    for at, (gain, shift) in enumerate(found.residual.gains):
        values = add_node(graph, "Mul", f"{name}.gain{at}", [values, gain.astype(np.float32)])
        if shift.any():
            values = add_node(graph, "Add", f"{name}.shift{at}", [values, shift.astype(np.float32)])
    return values


def _laid_out_as_given(found: Projector, d: Definition, y: gs.Tensor) -> gs.Tensor:
    """The op's map is channel-first. Restore the network's layout: flat, or channel-last."""
    shape, channels_last = lengths(found.residual.features)[1:], _has_channels_last(found)
    if len(shape) == 2 or channels_last:
        y = add_node(d.graph, "Reshape", f"{d.name}.flat", [y, integers(0, found.channels, -1)])
    if channels_last:
        y = add_node(d.graph, "Transpose", f"{d.name}.channels_last", [y], perm=[0, 2, 1])
    if channels_last and len(shape) > 2:
        y = add_node(d.graph, "Reshape", f"{d.name}.grid", [y, integers(0, *shape)])
    return y


def _after_the_mix(mix: gs.Node) -> Residual | None:
    last, gains = as_pointwise(next_node(mix.outputs[0])), list[Gain]()
    mixed = last.output if last else mix.outputs[0]
    while (add := next_node(mixed)) and add.op != "BatchNormalization" and (step := affine(add)):
        mixed, gains = add.outputs[0], [*gains, step[1:]]
    if not add or add.op != "Add" or any(map(is_constant, add.inputs)):
        return None
    features = next(each for each in add.inputs if source(each) is not mixed)
    return Residual(features, add.outputs[0], last, gains)
