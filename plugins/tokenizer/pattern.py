"""Finds a softmax over a map's positions that pools that same map, and defines it."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import add_node, is_constant, lengths, producer, source
from tokenrt.plugins.map_matching import (
    check_sizes,
    find_map,
    flatten,
    make_map,
    operands,
    scaled,
    weighted_by,
)
from tokenrt.plugins.matching import Match, linear_before, scaled_source, softmax_length
from tokenrt.plugins.tokenizer import KIND


def match(node: gs.Node) -> Match | None:
    if node.op != "Softmax" or not (weighted := weighted_by(node)):
        return None
    pool, pooled = weighted
    root, (logits, scale) = source(pooled.tensor), scaled_source(node.inputs[0])
    positions = softmax_length(node)
    tokens = int(np.prod(lengths(node.inputs[0]))) // positions
    channels = int(np.prod(lengths(root))) // positions
    fixed, recurrent = None, None
    if (first := linear_before(node.inputs[0])) and source(first[1]) is root:
        fixed = first[0].weight.T  # its bias is the same at every position, so softmax drops it
    elif product := producer(logits, "MatMul"):
        others = [each for each in operands(product) if source(each.tensor) is not root]
        if len(others) != 1:
            return None
        if is_constant(others[0].tensor):
            fixed = np.squeeze(others[0].tensor.values) * scale
            fixed = fixed if others[0].is_left else fixed.T
        elif len(others[0].tensor.shape) == 3:
            recurrent = others[0]
    if fixed is None and recurrent is None:
        return None
    check_sizes(tokens, channels)
    features = find_map(pooled.tensor, channels)

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        inputs = [features or make_map(d.graph, d.name, pooled.tensor, not pooled.is_left)]
        if recurrent:
            filters = recurrent.with_sum_axis(d.graph, f"{d.name}.filters", last=True)
            filters = scaled(d.graph, f"{d.name}.scale", filters, scale)
            inputs.append(filters)
        else:
            filters = d.constant("filters", np.asarray(fixed)[None])
        rows = flatten(d, inputs[0], channels)
        shares = d.node("Softmax", "softmax", d.node("MatMul", "logits", filters, rows), axis=-1)
        y = d.node("MatMul", "pool", shares, d.node("Transpose", "columns", rows, perm=[0, 2, 1]))
        if pooled.is_left:
            y = add_node(d.graph, "Transpose", f"{d.name}.tokens_last", [y], perm=[0, 2, 1])
        return Group(KIND, {"tokens": tokens}, inputs), y

    return Match([root, *([recurrent.tensor] if recurrent else [])], pool.outputs[0], define)
