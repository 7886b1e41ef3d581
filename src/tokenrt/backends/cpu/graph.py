"""The shipped graph, restated in the ops that a CPU runs quickly.

FP16 becomes FP32, with explicit rounding if asked. Q/DQ around a product becomes an integer
product. No quantiser is added, moved or dropped, so the integers are those that a GPU sees.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tokenrt.backends.cpu.integers import IntegerProducts
from tokenrt.bundle.fused import inline, set_nodes

# Ops whose outputs are copies of values that are rounded already.
COPYING_OPS = {"Reshape", "Transpose", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze"}
COPYING_OPS |= {"Flatten", "Gather", "Expand", "MaxPool", "Relu", "Identity", "Shape"}
NO_FLOAT_OUTPUT = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "IsNaN", "IsInf", "Equal"}
NO_FLOAT_OUTPUT |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def lower_for_cpu(model: onnx.ModelProto, exact_fp16: bool, saturating: bool) -> None:
    inline(model)
    shapes = {
        each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
        for each in model.graph.value_info
    }
    _fp16_to_fp32(model, exact_fp16)
    IntegerProducts(model, shapes, saturating).apply()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _fp16_to_fp32(model: onnx.ModelProto, exact: bool) -> None:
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
        elif node.op_type in NO_FLOAT_OUTPUT or not half.intersection(node.input):
            continue
        half.update(node.output if node.op_type == "Split" else node.output[:1])
        if exact and node.op_type not in COPYING_OPS:
            name = node.output[0]
            node.output[0] = f"{name}:unrounded"
            nodes += [
                helper.make_node("Cast", [node.output[0]], [f"{name}:16"], to=TensorProto.FLOAT16),
                helper.make_node("Cast", [f"{name}:16"], [name], to=TensorProto.FLOAT),
            ]
    set_nodes(model, nodes)


def _is_half(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.FLOAT16)
