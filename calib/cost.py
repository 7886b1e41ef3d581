"""What a choice of precisions costs to run: arithmetic, bytes and launches, all counted in bytes.

The rates are an Orin's, rounded, from its data sheet. They only rank choices, and predict no time.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.calib.layers import GraphLayer, find_skips, reads_int8_maps
from tokenrt.graphs.groups import OpenGraph, group_of, layer_of
from tokenrt.graphs.nodes import lengths, producer, sole_reader

MULTIPLY_ADDS_PER_BYTE = 200  # in INT8; FP16 does half as many
LAUNCH = 300_000  # a launch takes as long as moving this many bytes
TINY_SHARE = 0.002  # of the multiply-adds
MANY_WEIGHTS = 4 * LAUNCH  # a layer with more is bound by reading them, however few its rows


@dataclass(frozen=True)
class Activation:
    """A tensor that layers read, and the convolution, if any, whose launch writes it."""

    elements: int
    writer: str | None
    readers: list[str]
    also_as_floats: bool  # a node other than `readers` needs the tensor in floating point
    in_plugin: bool  # our kernels write either type, whatever they read

    def cost(self, int8: Collection[str]) -> float:
        """The cost of writing, converting and reading the tensor, if these layers are INT8."""
        as_int8 = sum(name in int8 for name in self.readers)
        as_floats = len(self.readers) - as_int8
        bytes_each, launches = as_int8 + 2 * as_floats, 0
        writes_int8 = self.writer in int8 or (self.writer and self.in_plugin)
        if writes_int8 and as_int8 and not (as_floats or self.also_as_floats):
            bytes_each += 1
        else:
            bytes_each += 2
            if self.writer in int8 and not self.in_plugin:  # TensorRT writes FP32, and casts it
                bytes_each, launches = bytes_each + 4 + 4, launches + 1
            if as_int8:
                bytes_each, launches = bytes_each + 2 + 1, launches + 1
        return bytes_each * self.elements + launches * LAUNCH


class Costs:
    def __init__(self, opened: OpenGraph, layers: dict[str, GraphLayer]) -> None:
        self.layers, self.activations = layers, _activations(opened, layers)
        self.stacked = {name for name, layer in layers.items() if _is_stacked(opened, layer)}

    def of(self, int8: Collection[str]) -> float:
        """The whole graph's cost, if these layers are INT8 and the rest are FP16."""
        layer_costs = (
            (layer.multiply_adds / MULTIPLY_ADDS_PER_BYTE + layer.weight.size)
            * (1 if name in int8 else 2)
            for name, layer in self.layers.items()
        )
        return sum(each.cost(int8) for each in self.activations) + sum(layer_costs)

    def cheapest(self) -> set[str]:
        """The layers that are worth running in INT8."""
        least = TINY_SHARE * sum(layer.multiply_adds for layer in self.layers.values())
        # A small layer gains nothing by itself. A convolution may, by keeping its neighbours INT8.
        small = {
            name
            for name, layer in self.layers.items()
            if layer.multiply_adds < least and layer.weight.size < MANY_WEIGHTS
        }
        convolutions = _unfused_convolutions(self.layers)
        int8 = {name for name, layer in self.layers.items() if layer.can_be_int8}
        int8 -= small.difference(convolutions) | self.stacked
        for name in convolutions:
            is_pointwise = self.layers[name].weight.shape[2] == 1
            if (is_pointwise or name in small) and self.of(int8 - {name}) < self.of(int8):
                int8.discard(name)
        return int8


def _unfused_convolutions(layers: dict[str, GraphLayer]) -> dict[str, gs.Node]:
    return {
        name: each.node
        for name, each in layers.items()
        if each.is_convolution and not each.in_fused_op
    }


def _is_stacked(opened: OpenGraph, layer: GraphLayer) -> bool:
    """The linear layers beside tokenizers and projectors become one product, if all are FP16."""
    if layer.is_convolution or layer.in_fused_op:
        return False
    x, y = layer.node.inputs[0], layer.node.outputs[0]
    biased = add.outputs[0] if (add := sole_reader(y, "Add")) else y
    return any(reads_int8_maps(opened, node) for node in (*x.inputs, *biased.outputs))


def _activations(opened: OpenGraph, layers: dict[str, GraphLayer]) -> list[Activation]:
    skips = find_skips(opened.graph, layers)
    convolutions = _unfused_convolutions(layers)
    reads = [(node, node.inputs[0], name) for name, node in convolutions.items()]
    reads += [(skip.add, skip.add.inputs[skip.at], skip.convolution) for skip in skips]
    tensors = {x.name: x for _, x, _ in reads}
    readers: dict[str, dict[int, str]] = defaultdict(dict)  # tensor -> a node's id -> its layer
    for node, x, name in reads:
        readers[x.name][id(node)] = name
    main_input = {id(skip.add): 1 - skip.at for skip in skips}
    after_fused: set[str] = set()
    for node in opened.graph.nodes:
        if group_of(node) in opened.groups or any(x.name in after_fused for x in node.inputs):
            after_fused.update(x.name for x in node.outputs)

    def writer(x: gs.Tensor) -> str | None:
        """The convolution that writes `x`, with any ReLU, pooling and skip connection after it."""
        while (step := producer(x)) and (step.op in ("Relu", "MaxPool") or id(step) in main_input):
            x = step.inputs[main_input.get(id(step), 0)]
        name = layer_of(conv) if (conv := producer(x, "Conv")) else None
        return name if name in convolutions else None

    return [
        Activation(
            int(np.prod(lengths(x))),
            writer(x),
            list(readers[name].values()),
            not all(id(n) in readers[name] or reads_int8_maps(opened, n) for n in x.outputs),
            name in after_fused,
        )
        for name, x in tensors.items()
    ]
