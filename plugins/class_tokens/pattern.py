"""Finds the stack of class tokens from its Concat, and defines it."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import constant_operand, epsilon_of, producer, sole_reader
from tokenrt.plugins.class_tokens import KIND
from tokenrt.plugins.matching import Match, define_norm, define_tokens, expect_norm, picked_token


def match(node: gs.Node) -> Match | None:
    if node.op != "Concat" or len(node.inputs) < 2 or not (add := sole_reader(node.outputs[0])):
        return None
    picks = list(map(picked_token, node.inputs))
    streams = [each[0] for each in picks if each and each[1] == 0]
    positions = add.op == "Add" and constant_operand(add)
    shape = node.outputs[0].shape[1:]
    last = None if picks[-1] else producer(node.inputs[-1], "Add")
    if len({id(each) for each in streams}) != len(node.inputs) - bool(last) or not positions:
        return None
    norm = None
    if last:
        token, normed = sorted(last.inputs, key=lambda x: bool(producer(x, "LayerNormalization")))
        norm = expect_norm(normed, "what its last token gains")
    inputs = [*streams, token] if norm else streams

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        rows = [define_tokens(d, f"token{at}", x, 0) for at, x in enumerate(streams)]
        if norm:
            rows.append(d.node("Add", "passed", token, define_norm(d, "norm", token, norm)))
        added = d.constant("positions", np.broadcast_to(positions[1], (1, *shape)))
        y = d.node("Add", "placed", d.node("Concat", "stack", *rows, axis=1), added)
        return Group(KIND, {"epsilon": epsilon_of(norm) if norm else 0.0}, inputs), y

    return Match(inputs, add.outputs[0], define)
