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
    streams = [each[0] for each in map(picked_token, node.inputs[:-1]) if each and each[1] == 0]
    last, positions = producer(node.inputs[-1], "Add"), add.op == "Add" and constant_operand(add)
    if len({id(each) for each in streams}) < len(node.inputs) - 1 or not last or not positions:
        return None
    token, normalised = sorted(last.inputs, key=lambda x: bool(producer(x, "LayerNormalization")))
    norm, shape = expect_norm(normalised, "what its last token gains"), node.outputs[0].shape[1:]

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        rows = [define_tokens(d, f"token{at}", x, 0) for at, x in enumerate(streams)]
        rows.append(d.node("Add", "passed", token, define_norm(d, "norm", token, norm)))
        added = d.constant("positions", np.broadcast_to(positions[1], (1, *shape)))
        y = d.node("Add", "placed", d.node("Concat", "stack", *rows, axis=1), added)
        return Group(KIND, {"epsilon": epsilon_of(norm)}, [*streams, token]), y

    return Match([*streams, token], add.outputs[0], define)
