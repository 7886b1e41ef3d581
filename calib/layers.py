"""A graph's convolutions and linear layers, and the skip connections that join them."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import OpenGraph, group_of, layer_of, open_graph
from tokenrt.graphs.nodes import is_constant, lengths, producer, sole_reader


@dataclass(frozen=True)
class GraphLayer:
    name: str
    node: gs.Node
    multiply_adds: int
    in_fused_op: bool

    @property
    def is_convolution(self) -> bool:
        return bool(self.node.op == "Conv")

    @property
    def can_be_int8(self) -> bool:
        """Grouped convolutions get no tensor cores, and lose much in INT8."""
        return self.node.attrs.get("group", 1) == 1 and len(self.node.inputs[1].shape) in (2, 4)

    @property
    def weight(self) -> np.ndarray:
        """(outputs, inputs, taps)"""
        values = self.node.inputs[1].values
        return values.reshape(*values.shape[:2], -1) if self.is_convolution else values.T[..., None]

    @property
    def preceding_norm(self) -> gs.Node | None:
        """The LayerNorm that feeds this layer alone, into which a smoothing folds."""
        x = self.node.inputs[0]
        norm = producer(x, "LayerNormalization")
        if norm is None or self.is_convolution or not sole_reader(x) or len(norm.inputs) != 3:
            return None
        fits = all(is_constant(each) and len(each.shape) == 1 for each in norm.inputs[1:])
        return norm if fits else None

    @property
    def preceding_convolution(self) -> gs.Node | None:
        """As `preceding_norm`, for a convolution. A positive gain passes ReLU and max-pooling."""
        x = self.node.inputs[0]
        while sole_reader(x) and (step := producer(x, "Relu", "MaxPool")):
            x = step.inputs[0]
        conv = producer(x, "Conv") if self.is_convolution and sole_reader(x) else None
        return conv if conv and all(map(is_constant, conv.inputs[1:])) else None

    @property
    def smooths_for_free(self) -> bool:
        return self.in_fused_op or bool(self.preceding_norm or self.preceding_convolution)


@dataclass(frozen=True)
class Skip:
    """The other input of an Add that follows a convolution. In INT8, TensorRT fuses the two."""

    add: gs.Node
    at: int  # which of the Add's inputs is the skip connection
    convolution: str

    @property
    def name(self) -> str:
        return f"{self.convolution}+skip"


def open_with_layers(content: bytes) -> tuple[OpenGraph, dict[str, GraphLayer]]:
    opened = open_graph(content)
    layers = {}
    for node in opened.graph.nodes:
        if node.op in ("Conv", "MatMul") and all(map(is_constant, node.inputs[1:])):
            shape = node.inputs[1].shape
            each_output = np.prod(shape[1:]) if node.op == "Conv" else shape[-2:][0]
            work = int(each_output * np.prod(lengths(node.outputs[0])))
            name = layer_of(node)
            layers[name] = GraphLayer(name, node, work, group_of(node) in opened.groups)
    return opened, layers


def reads_int8_maps(opened: OpenGraph, node: gs.Node) -> bool:
    """Whether the node is in a fused op that can read the same INT8 map as a convolution."""
    group = opened.groups.get(group_of(node))
    return group is not None and group.kind in ("Tokenizer", "Projector")


def find_skips(graph: gs.Graph, layers: dict[str, GraphLayer]) -> list[Skip]:
    skips = []
    for node in graph.nodes:
        if node.op != "Add" or group_of(node) or any(map(is_constant, node.inputs)):
            continue
        sources = [producer(each, "Conv") if sole_reader(each) else None for each in node.inputs]
        joined = [layers.get(layer_of(each)) if each else None for each in sources]
        work = [each.multiply_adds if each and each.can_be_int8 else 0 for each in joined]
        main_at = int(np.argmax(work))
        main = joined[main_at]
        if main and max(work) and node.inputs[0].shape == node.inputs[1].shape:
            skips.append(Skip(node, 1 - main_at, main.name))
    return skips
