"""The shipped graph, restated in the ops that a CPU runs quickly.

FP16 becomes FP32, with explicit rounding if asked. Q/DQ around a product becomes an integer
product. No quantiser is added, moved or dropped, so the integers are those that a GPU sees.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tokenrt.fused import inline, set_nodes

# Ops whose outputs are copies of values that are rounded already.
MOVES = {"Reshape", "Transpose", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze", "Flatten"}
MOVES |= {"Gather", "Expand", "MaxPool", "Relu", "Identity", "Shape"}


def lower_for_cpu(model: onnx.ModelProto, exact_fp16: bool, saturating: bool) -> None:
    inline(model)
    _widen_fp16(model, exact_fp16)
    _IntegerProducts(model, saturating).apply()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _widen_fp16(model: onnx.ModelProto, exact: bool) -> None:
    graph = model.graph
    half = {value.name for value in graph.input if _is_half(value)}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            half.add(tensor.name)
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for value in (*graph.input, *graph.output):
        if _is_half(value):
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.value_info[:]
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "Cast":
            target = next(each for each in node.attribute if each.name == "to")
            if target.i != TensorProto.FLOAT16:
                continue
            target.i = TensorProto.FLOAT
        elif node.op_type in ("Shape", "ArgMax") or not half.intersection(node.input):
            continue
        half.update(node.output)
        if exact and node.op_type not in MOVES:
            name = node.output[0]
            node.output[0] = f"{name}:unrounded"
            nodes += [
                helper.make_node("Cast", [node.output[0]], [f"{name}:16"], to=TensorProto.FLOAT16),
                helper.make_node("Cast", [f"{name}:16"], [name], to=TensorProto.FLOAT),
            ]
    set_nodes(model, nodes)


def _is_half(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.FLOAT16)


class _IntegerProducts:
    def __init__(self, model: onnx.ModelProto, saturating: bool) -> None:
        self.model, self.saturating = model, saturating
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.nodes: list[onnx.NodeProto] = []

    def apply(self) -> None:
        for node in self.model.graph.node:
            sources = [self.producers.get(name) for name in node.input[:2]]
            quantised = [each for each in sources if each and each.op_type == "DequantizeLinear"]
            if node.op_type == "QuantizeLinear" or (
                node.op_type == "DequantizeLinear" and node.input[0] not in self.constants
            ):
                node.input[2] = self._constant("unsigned zero", np.array(128, np.uint8))
            elif node.op_type == "MatMul" and len(quantised) == 2:
                node = self._matmul(node, *quantised)
            elif node.op_type == "Conv" and len(quantised) == 2:
                steps, scales = (self._value(name) for name in quantised[1].input[:2])
                weight = steps * scales.reshape(-1, 1, 1, 1)
                node.input[1] = self._constant(f"{node.name}:weight", weight)
            self.nodes.append(node)
        set_nodes(self.model, self.nodes)

    def _matmul(
        self, node: onnx.NodeProto, data: onnx.NodeProto, weight: onnx.NodeProto
    ) -> onnx.NodeProto:
        inputs = [data.input[0], weight.input[0], data.input[1], weight.input[1], data.input[2]]
        if self.saturating:  # u8 x u8 is the exact form there
            unsigned = self._value(weight.input[0]).view(np.uint8) ^ 128
            inputs[1] = self._constant(f"{node.name}:weight", unsigned)
            inputs.append(data.input[2])
        return helper.make_node(
            "MatMulIntegerToFloat", inputs, node.output, node.name, domain="com.microsoft"
        )

    def _value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def _constant(self, name: str, value: np.ndarray) -> str:
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(value, name)
            self.model.graph.initializer.append(self.constants[name])
        return name
