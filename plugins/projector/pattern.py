"""Finds a softmax over tokens whose mix is added to a map, folds W_Q into the keys, defines it."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import add_node, integers, lengths, producer, source
from tokenrt.plugins.map_matching import (
    check_sizes,
    find_map,
    flatten,
    make_map,
    operands,
    scaled,
    weighted_by,
)
from tokenrt.plugins.matching import (
    Match,
    NearMissError,
    linear_before,
    next_node,
    scaled_source,
    softmax_length,
)
from tokenrt.plugins.projector import KIND


def match(node: gs.Node) -> Match | None:
    if node.op != "Softmax" or not (weighted := weighted_by(node)):
        return None
    (mix, values), (logits, scale) = weighted, scaled_source(node.inputs[0])
    product, add = producer(logits, "MatMul"), next_node(weighted[0].outputs[0])
    if not product or not add or add.op != "Add":
        return None
    x = next(each for each in add.inputs if source(each) is not mix.outputs[0])
    sides, root = operands(product), source(x)
    layers = [linear_before(each.tensor) for each in sides]
    from_map = [
        source(each.tensor) is root or (layer is not None and source(layer[1]) is root)
        for each, layer in zip(sides, layers, strict=True)
    ]
    if sum(from_map) != 1:  # both: the tokens' own transformer
        return None
    at = from_map.index(True)
    keys, first = sides[1 - at], layers[at] if source(sides[at].tensor) is not root else None
    tokens = softmax_length(node)
    channels = int(np.prod(lengths(values.tensor))) // tokens
    check_sizes(tokens, channels)
    if len(keys.tensor.shape) != 3:
        raise NearMissError("its keys are not (batch, tokens, channels)")
    features, flat = find_map(x, channels), lengths(x)[1:]
    channels_last = len(flat) == 2 and flat[-1] == channels and not values.is_left

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        graph, name = d.graph, d.name
        folded = plain = keys.with_sum_axis(graph, f"{name}.keys", last=True)
        bias = []
        if first:
            query, weight = first[0], (first[0].weight.T * scale).astype(np.float32)
            folded = add_node(graph, "MatMul", query.name + ".folded", [plain, weight])
            if query.bias.any():
                column = (query.bias[:, None] * scale).astype(np.float32)
                bias = [add_node(graph, "MatMul", query.name + ".folded_bias", [plain, column])]
        else:
            folded = scaled(graph, f"{name}.scale", plain, scale)
        inputs = [features or make_map(graph, name, x, channels_last), folded]
        inputs += [values.with_sum_axis(graph, f"{name}.values", last=False), *bias]
        y = d.node("MatMul", "logits", folded, flatten(d, inputs[0], channels))
        y = d.node("Add", "biased", y, *bias) if bias else y
        by_channel = d.node("Transpose", "values_by_channel", inputs[2], perm=[0, 2, 1])
        y = d.node("MatMul", "mix", by_channel, d.node("Softmax", "softmax", y, axis=1))
        shape = lengths(features)[1:] if features else (channels, -1, 1)
        y = d.node(
            "Add", "residual", inputs[0], d.node("Reshape", "to_map", y, integers(0, *shape))
        )
        if len(flat) == 2:
            y = add_node(graph, "Reshape", f"{name}.flat", [y, integers(0, channels, -1)])
        if channels_last:
            y = add_node(graph, "Transpose", f"{name}.channels_last", [y], perm=[0, 2, 1])
        return Group(KIND, {}, inputs), y

    return Match([root, keys.tensor, values.tensor], add.outputs[0], define)
