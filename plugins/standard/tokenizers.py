"""Tokenizers: up to four tokenizers side by side, each with its linear layer."""

import numpy as np
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.plugins.planning import (
    Planner,
    View,
    tiles,
)
from tokenrt.plugins.standard.graph import Arrays, MatchedOp, TypedGraph, Walk, input_scale
from tokenrt.plugins.standard.linear import half_linear
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.products import (
    Epilogue,
    linear,
)
from tokenrt.plugins.tokenizer.plan import MOST_MAPS, tokenize

KIND = "Tokenizers"
GOES_FIRST = True


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    """Tokenizers with fixed filters, each followed by an FP16 linear layer, and then joined."""
    first = _widened(graph, node)
    joined = first and first[1].peek("Concat")
    if not joined or attributes(joined) != {"axis": 1} or len(joined.input) > MOST_MAPS:
        return None
    branches = {}
    for other in graph.model.graph.node:
        if (found := _widened(graph, other)) and found[1].peek("Concat") is not None:
            branches[found[1].tensor] = (other, *found)
    if not all(graph.read(name).stored in branches for name in joined.input):
        return None
    constants, covers, maps = Arrays(), [], []
    for at, name in enumerate(joined.input):
        tokenizer, layer, walk = branches[graph.read(name).stored]
        constants |= {f"{part}{at}": layer[f"widen.{part}"] for part in ("weight", "bias")}
        constants[f"filters{at}"] = graph.fused[tokenizer.name].constants["filters"][0]
        covers += [tokenizer.name, *walk.covers]
        maps.append(tokenizer.input[0])
    if (
        len({len(constants[f"filters{at}"]) for at in range(len(maps))}) > 1
        or len(constants["bias0"]) % 32
    ):
        return None
    return graph.wire(KIND, Walk(graph, joined.output[0], [*covers, joined.name]), maps, constants)


def _widened(graph: TypedGraph, node: NodeProto) -> tuple[Arrays, Walk] | None:
    if (
        node.op_type != "Tokenizer"
        or node.name not in graph.fused
        or not graph.fused[node.name].constants
    ):
        return None
    return half_linear(graph, graph.walk(node).peek("MatMul"), "widen")


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    """The tokens lie in blocks along a diagonal, so that one product widens them all.

    An INT8 map's tokens stay in its steps: its scale goes into its filters and its weights.
    """
    filters, weights, biases = (
        [node.constants[f"{part}{at}"].astype(np.float32) for at in range(len(inputs))]
        for part in ("filters", "weight", "bias")
    )
    scales = [input_scale(node, at) for at in range(len(inputs))]
    joined = np.concatenate(list(map(np.multiply, filters, scales)), 1)
    weight = np.concatenate(list(map(np.multiply, weights, scales)))
    blocks = planner.scratch(output.rows, tiles(len(weight), 128) * 128)
    tokenize(planner, inputs, planner.constant(joined.astype(np.float16)), blocks)
    # Each output's weights are brought near 1, where FP16 keeps all their digits.
    weight = np.pad(weight, ((0, blocks.width - len(weight)), (0, 0))).T
    size, nothing = 2.0 ** np.frexp(np.abs(weight).max(1))[1], np.zeros(blocks.width)
    layer = PackedLayer(
        (weight.T / size).T.astype(np.float16), size, 0 * size, nothing + 1, nothing
    )
    bias = planner.constant(np.repeat(biases, output.rows // len(inputs), 0))
    linear(planner, layer, blocks, output, Epilogue(residual=bias), single_tactic=True)


RECOGNISERS = [recognise]
