"""Finds a softmax over tokens whose mix is added to a map, and defines it.

W_Q folds into the keys, and a linear layer or a gain after the mix into the values.
"""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import add_node, affine, integers, is_constant, lengths, producer, source
from tokenrt.plugins.matching import Match, NearMissError, next_node, scaled_source, softmax_length
from tokenrt.plugins.matching.linear import Linear, as_pointwise
from tokenrt.plugins.matching.maps import (
    SURELY_POSITIONS,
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


def match(node: gs.Node) -> Match | None:
    if not (weighted := weighted_by(node)):
        return None
    (mix, shares, values), (logits, scale) = weighted, scaled_source(node.inputs[0])
    product, after = producer(logits, "MatMul"), _after_the_mix(mix)
    if not product or not after:
        return None
    x, output, last, gains = after
    sides, root, tokens = operands(product), source(x), shares.summed
    if any(one is other for one, _ in sides[0].origins for other, _ in sides[1].origins):
        return None  # the tokens' own transformer
    found = [
        (keys, layer)
        for queries, keys in zip(sides, sides[::-1], strict=True)
        for origin, layer in queries.origins
        if origin is root
    ]
    if tokens >= shares.kept and (not found or tokens > SURELY_POSITIONS):
        return None  # it pools a map, as a tokenizer does
    if not found:
        norms = (producer(y, "LayerNormalization") for side in sides for y, _ in side.origins)
        if any(norm and norm.inputs[0] is x for norm in norms):
            return None  # a transformer's attention, with fewer keys than queries
        raise NearMissError(
            "it is added to another map than its queries are made from",
            "make the queries from the map that it is added to",
        )
    if softmax_length(node) != tokens:
        raise NearMissError(
            "its softmax is over the map's positions, not the tokens", "take it over the tokens"
        )
    (keys, query), channels = found[0], int(np.prod(lengths(x))) // shares.kept
    check_sizes(tokens, channels, shares.heads)
    if is_constant(keys.tensor) and (not query or x.shape[0] != 1):
        raise NearMissError("its keys are the same for every image", "make them from tokens")
    features, flat = find_map(x, channels), lengths(x)[1:]
    channels_last = flat[-1] == channels and (
        flat[0] != channels or (len(flat) == 2 and not values.is_left)
    )

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        graph, name, bias = d.graph, d.name, []
        plain = keys.with_sum_axis(graph, f"{name}.keys", last=True)
        inputs = [features or make_map(graph, name, x, channels, channels_last)]
        inputs.append(folded(graph, f"{name}.scale", plain, query, scale))
        if query and query.bias.any():
            column = (query.bias[:, None] * scale).astype(np.float32)
            bias = [add_node(graph, "MatMul", query.name + ".folded_bias", [plain, column])]
        y = values.with_sum_axis(graph, f"{name}.values", last=False)
        y = last.moved_to(graph, y, f"{last.name}.folded") if last else y
        for at, (gain, shift) in enumerate(gains):
            y = add_node(graph, "Mul", f"{name}.gain{at}", [y, gain.astype(np.float32)])
            if shift.any():
                y = add_node(graph, "Add", f"{name}.shift{at}", [y, shift.astype(np.float32)])
        inputs += [y, *bias]
        y = d.node("MatMul", "logits", inputs[1], flatten(d, inputs[0], channels))
        y = d.node("Add", "biased", y, *bias) if bias else y
        by_channel = d.node("Transpose", "values_by_channel", inputs[2], perm=[0, 2, 1])
        y = d.node("MatMul", "mix", by_channel, d.node("Softmax", "softmax", y, axis=1))
        shape = lengths(features)[1:] if features else (channels, -1, 1)
        y = d.node(
            "Add", "residual", inputs[0], d.node("Reshape", "to_map", y, integers(0, *shape))
        )
        if len(flat) == 2 or channels_last:
            y = add_node(graph, "Reshape", f"{name}.flat", [y, integers(0, channels, -1)])
        if channels_last:
            y = add_node(graph, "Transpose", f"{name}.channels_last", [y], perm=[0, 2, 1])
        if channels_last and len(flat) > 2:
            y = add_node(graph, "Reshape", f"{name}.grid", [y, integers(0, *flat)])
        return Group(KIND, {}, inputs), y

    return Match([root, keys.tensor, values.tensor], output, define)


def _after_the_mix(mix: gs.Node) -> tuple[gs.Tensor, gs.Tensor, Linear | None, list[Gain]] | None:
    """The map that the mix is added to, their sum, and the layer and gains on the way there."""
    last, gains = as_pointwise(next_node(mix.outputs[0])), list[Gain]()
    mixed = last.output if last else mix.outputs[0]
    while (add := next_node(mixed)) and add.op != "BatchNormalization" and (step := affine(add)):
        mixed, gains = add.outputs[0], [*gains, step[1:]]
    if not add or add.op != "Add" or any(map(is_constant, add.inputs)):
        return None
    x = next(each for each in add.inputs if source(each) is not mixed)
    return x, add.outputs[0], last, gains
