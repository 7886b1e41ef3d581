"""Reads a quantised graph, looking through Casts and DequantizeLinears, which need no launch."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from tokenrt.bundle.fused import FusedNode, attributes, fused_nodes, port_of
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.steps.layers import PackedLayer

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
PLAIN = {"dilations": [1, 1], "auto_pad": b"NOTSET"}  # no dilation and no automatic padding
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class StoredTensor:
    """A node reads `name`, and the plan holds it as `stored`: FP16, or INT8 with a `scale`."""

    name: str
    stored: str
    scale: np.ndarray | None = None


@dataclass(frozen=True)
class MatchedOp:
    """An op, with the names of its tensors. An INT8 input has a constant `input<at>.scale`."""

    name: str
    node: FusedNode
    inputs: Sequence[StoredTensor]
    outputs: Sequence[str]
    covers: Sequence[str]  # the names of the nodes that it replaces
    # Tensors that are blocks of the first output: (first row, rows, first column, columns).
    parts: Mapping[str, tuple[int, int, int, int]] = field(default_factory=dict)


@dataclass
class Walk:
    """Walks forward from a tensor, covering each node that is the current tensor's only reader."""

    graph: "TypedGraph"
    tensor: str
    covers: list[str]
    only: NodeProto | None = None  # the reader to follow first, if the tensor has several

    def peek(self, op: str) -> NodeProto | None:
        readers = [self.only] if self.only else self.graph.readers(self.tensor)
        node = readers[0] if len(readers) == 1 else None
        return node if node and node.op_type == op and node.name not in self.graph.covered else None

    def take(self, node: NodeProto) -> NodeProto:
        self.tensor, self.only = node.output[0], None
        self.covers.append(node.name)
        return node

    def step(self, op: str) -> NodeProto | None:
        return self.take(node) if (node := self.peek(op)) else None

    def other_input(self, node: NodeProto) -> str:
        is_first = self.graph.read(node.input[0]).stored == self.graph.read(self.tensor).stored
        return str(node.input[1 if is_first else 0])

    def constant_step(self, op: str, shape: Sequence[int]) -> np.ndarray | None:
        """Takes an Add or Mul by a scalar or per-channel constant. Returns a value per channel."""
        node = self.peek(op)
        value = self.graph.constant(self.other_input(node)) if node else None
        if node is None or value is None:
            return None
        if value.size > 1 and tuple(dropwhile(lambda n: n == 1, value.shape)) != tuple(shape):
            return None
        self.take(node)
        return np.broadcast_to(value.ravel(), shape[0]).astype(np.float64)

    def quantiser(self, with_shift: bool = False) -> np.ndarray | None:
        """Takes a quantiser and any smoothing before it. Returns (2, channels) gain and shift."""
        port, ahead = self.graph.port(self.tensor), replace(self, covers=[])
        shape = (port.shape[0], 1, 1) if len(port.shape) == 3 else port.shape[-1:]
        gain = ahead.constant_step("Mul", shape)
        shift = ahead.constant_step("Add", shape) if with_shift and gain is not None else None
        if not (node := ahead.step("QuantizeLinear")) or (gain is not None and gain.min() <= 0):
            return None
        self.tensor, self.covers, self.only = ahead.tensor, self.covers + ahead.covers, None
        ones = np.ones(shape[0])
        pair = ones if gain is None else gain, 0 * ones if shift is None else shift
        return np.array(pair) / self.graph.constant(node.input[1])

    def port(self) -> Port:
        return self.graph.port(self.tensor)


class TypedGraph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.fused = model, fused_nodes(model)
        self.outputs = [each.name for each in model.graph.output]
        self.covered: set[str] = set()
        self._constants = {each.name: each for each in model.graph.initializer}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._readers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def is_free(self, node: NodeProto) -> bool:
        is_cast = node.op_type == "Cast" and attributes(node)["to"] in FLOATS
        return node.op_type == "DequantizeLinear" or (is_cast and self._is_float(node.input[0]))

    def constant(self, name: str) -> np.ndarray | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def producer(self, name: str, op: str) -> NodeProto | None:
        node = self._producers.get(self.read(name).stored)
        return node if node and node.op_type == op else None

    def read(self, name: str) -> StoredTensor:
        stored = name
        while (node := self._producers.get(stored)) and self.is_free(node):
            stored = node.input[0]
            if node.op_type == "DequantizeLinear":
                return StoredTensor(name, stored, self.constant(node.input[1]))
        return StoredTensor(name, stored)

    def readers(self, name: str) -> list[NodeProto | None]:
        """The nodes that read a tensor, looking through Casts. None stands for a graph output."""
        found: list[NodeProto | None] = [None] if name in self.outputs else []
        for node in self._readers[name]:
            is_cast = node.op_type == "Cast" and self.is_free(node)
            found += self.readers(node.output[0]) if is_cast else [node]
        return found

    def port(self, name: str) -> Port:
        """The tensor's shape and type in a plan, which holds FP32 tensors as FP16."""
        port = port_of(self.model, name)
        return replace(port, dtype="float16") if port.dtype == "float32" else port

    def walk(self, node: NodeProto) -> Walk:
        return Walk(self, node.output[0], [node.name])

    def layer(self, node: NodeProto, role: str) -> Arrays | None:
        """A Conv's or MatMul's constants, named as a fused op's are. None if it is FP32."""
        x, weights = self.read(node.input[0]), self.read(node.input[1])
        weight = self.constant(weights.stored)
        if weight is None or weight.dtype != (np.float16 if x.scale is None else np.int8):
            return None
        outputs = len(weight) if node.op_type == "Conv" else weight.shape[-1]
        bias = self.constant(node.input[2]) if len(node.input) > 2 else np.zeros(outputs)
        parts = {
            "weight": weight,
            "bias": bias,
            "weight_scale": weights.scale,
            "input_scale": x.scale,
        }
        found = {f"{role}.{name}": value for name, value in parts.items() if value is not None}
        return None if bias is None else found

    def wire(
        self,
        kind: str,
        walk: Walk,
        inputs: Sequence[str],
        constants: Arrays,
        to_int8: np.ndarray | None = None,
        **settings: float,
    ) -> MatchedOp:
        """Makes an op of the walk's nodes. `to_int8` becomes the constant `output.operand`."""
        reads = list(map(self.read, inputs))
        constants = dict(constants)
        for at, read in enumerate(reads):
            if read.scale is not None:
                constants[f"input{at}.scale"] = read.scale
        if to_int8 is not None:
            constants["output.operand"] = to_int8
        ports = [self.port(each.stored) for each in reads]
        node = FusedNode(kind, settings, ports, walk.port(), constants)
        return MatchedOp(walk.covers[0], node, reads, [walk.tensor], walk.covers)

    def _is_float(self, name: str) -> bool:
        return port_of(self.model, name).dtype in ("float16", "float32")


def has_only(node: NodeProto, **allowed: Any) -> bool:
    """Whether all the node's attributes are in `allowed` with that value. None allows any value."""
    return all(
        name in allowed and allowed[name] in (None, value)
        for name, value in attributes(node).items()
    )


Recogniser = Callable[[TypedGraph, NodeProto], MatchedOp | None]


def input_scale(node: FusedNode, at: int) -> float:
    return float(node.constants[f"input{at}.scale"]) if node.inputs[at].dtype == "int8" else 1.0


def output_gain(node: FusedNode) -> np.ndarray:
    """The gain that quantises the output, or ones. It is positive, so it commutes with ReLU."""
    return node.constants.get("output.operand", np.ones((2, node.output.shape[0])))[0]


def to_stored(node: FusedNode, layer: PackedLayer) -> PackedLayer:
    return layer.scaled(output_gain(node)) if node.output.dtype == "int8" else layer
