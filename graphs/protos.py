"""A graph, or a part of one, as an ONNX model; and shapes from ONNX's inference."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from tokenrt.bundle.fused import OPSET
from tokenrt.graphs.nodes import is_constant


def to_model(
    nodes: Sequence[gs.Node],
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    weights: bool = True,
) -> onnx.ModelProto:
    """Some nodes of a graph as a model. Without `weights`, large constants are only declared."""
    constants = {each.name: each for node in nodes for each in node.inputs if is_constant(each)}
    stored = {name: each for name, each in constants.items() if weights or np.prod(each.shape) < 9}
    declared = [*inputs, *(each for name, each in constants.items() if name not in stored)]
    graph = helper.make_graph(
        [_node_proto(node) for node in nodes],
        "tokenrt",
        [describe(each) for each in declared],
        [describe(each) for each in outputs],
        [numpy_helper.from_array(each.values, name) for name, each in stored.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", OPSET)])


def describe(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return helper.make_empty_tensor_value_info(tensor.name)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_value_info(tensor.name, kind, tensor.shape)


def infer_shapes(graph: gs.Graph) -> None:
    """Give new tensors their types and shapes."""
    tensors = {each.name: each for node in graph.nodes for each in node.outputs}
    model = to_model(graph.nodes, graph.inputs, [], weights=False)
    model.graph.value_info.extend(describe(each) for each in tensors.values() if each.shape)
    for value in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
        tensor, kind = tensors[value.name], value.type.tensor_type
        if tensor.shape is None and kind.HasField("shape"):
            tensor.dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            tensor.shape = [axis.dim_value or "batch" for axis in kind.shape.dim]


def _node_proto(node: gs.Node) -> onnx.NodeProto:
    attributes = {
        name: numpy_helper.from_array(value.values) if isinstance(value, gs.Tensor) else value
        for name, value in node.attrs.items()
    }
    inputs, outputs = ([each.name for each in side] for side in (node.inputs, node.outputs))
    return helper.make_node(node.op, inputs, outputs, node.name, **attributes)
