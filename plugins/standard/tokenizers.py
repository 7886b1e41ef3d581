"""Tokenizers: up to four tokenizers side by side, each with its linear layer."""

import numpy as np
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.plugins.planning import Planner, View, tiles
from tokenrt.plugins.standard.graph import Arrays, MatchedOp, TypedGraph, Walk, input_scale
from tokenrt.plugins.standard.linear import half_linear
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.products import Epilogue, linear
from tokenrt.plugins.tokenizer.plan import MOST_MAPS, tokenize

KIND = "Tokenizers"
GOES_FIRST = True


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    """Tokenizers with fixed filters, each followed by an FP16 linear layer, and concatenated."""
    first = _following_linear(graph, node)
    joined = first and first[1].peek("Concat")
    if not joined or attributes(joined) != {"axis": 1} or len(joined.input) > MOST_MAPS:
        return None
    branches = {}
    for other in graph.model.graph.node:
        if (found := _following_linear(graph, other)) and found[1].peek("Concat") is not None:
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
    token_counts = {len(constants[f"filters{at}"]) for at in range(len(maps))}
    if len(token_counts) > 1 or len(constants["bias0"]) % 32:
        return None
    return graph.wire(KIND, Walk(graph, joined.output[0], [*covers, joined.name]), maps, constants)


def _following_linear(graph: TypedGraph, node: NodeProto) -> tuple[Arrays, Walk] | None:
    """The FP16 linear layer after `node`, if `node` is a tokenizer with fixed filters."""
    is_tokenizer = node.op_type == "Tokenizer" and node.name in graph.fused
    if not is_tokenizer or not graph.fused[node.name].constants:
        return None
    return half_linear(graph, graph.walk(node).peek("MatMul"), "widen")


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    """Stores the tokens as a block-diagonal matrix, so that one product runs all the linear layers.

    An INT8 map is pooled as raw values, and its scale is folded into its filters and weights.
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
    # Scale each output's weights to near 1 by a power of two, so that FP16 keeps their precision.
    weight = np.pad(weight, ((0, blocks.width - len(weight)), (0, 0))).T
    scale = 2.0 ** np.frexp(np.abs(weight).max(1))[1]
    weight = (weight.T / scale).T.astype(np.float16)
    layer = PackedLayer(weight, scale, 0 * scale, np.ones(blocks.width), np.zeros(blocks.width))
    bias = planner.constant(np.repeat(biases, output.rows // len(inputs), 0))
    linear(planner, layer, blocks, output, Epilogue(residual=bias), single_tactic=True)


RECOGNISERS = [recognise]
