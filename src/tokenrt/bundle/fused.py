"""Fused nodes in an ONNX model: reading them, and inlining their definitions.

A node's definition is the local function whose `overload` is the node's name. Inside it a node
is named `<layer>@<role>`, and once inlined `<layer>@<fused node>/<role>`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tokenrt.bundle.launch_plan import Port

DOMAIN = "tokenrt"
OPSET = 20
KEEPS_FP32 = "tokenrt.wide"  # in a model's metadata, if values outside its fused ops overflow FP16


@dataclass(frozen=True)
class FusedNode:
    kind: str
    attributes: dict[str, float]
    inputs: list[Port]
    output: Port
    constants: dict[str, np.ndarray]
    more_outputs: tuple[Port, ...] = ()


def fused_nodes(model: onnx.ModelProto) -> dict[str, FusedNode]:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    return {
        node.name: FusedNode(
            node.op_type,
            attributes(node),
            [port_of(model, name) for name in node.input if name not in constants],
            port_of(model, node.output[0]),
            {
                name.removeprefix(f"{node.name}/"): numpy_helper.to_array(constants[name])
                for name in node.input
                if name in constants
            },
        )
        for node in model.graph.node
        if node.domain == DOMAIN
    }


def port_of(model: onnx.ModelProto, name: str) -> Port:
    values = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    kind = next(each for each in values if each.name == name).type.tensor_type
    shape = tuple(axis.dim_value for axis in kind.shape.dim[1:])
    return Port(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type).name)


def inline(model: onnx.ModelProto) -> None:
    """Replace fused nodes by their definitions."""
    definitions = {function.overload: function for function in model.functions}
    nodes = []
    for node in model.graph.node:
        if node.domain != DOMAIN:
            nodes.append(node)
            continue
        function = definitions[node.overload]
        outer = dict(
            zip((*function.input, *function.output), (*node.input, *node.output), strict=True)
        )
        for inner in function.node:
            layer, role = inner.name.split("@")
            inner.name = f"{layer}@{node.name}/{role}"
            for names in (inner.input, inner.output):
                names[:] = [outer.get(name, name and f"{node.name}/{name}") for name in names]
            if inner.op_type == "Constant":
                constant = model.graph.initializer.add()
                constant.CopyFrom(inner.attribute[0].t)
                constant.name = inner.output[0]
            else:
                nodes.append(inner)
    set_nodes(model, nodes)
    del model.functions[:], model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", OPSET))
    model.ir_version = 9


def set_nodes(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
    """Give the graph these nodes, less the nodes and constants that its outputs do not need."""
    graph = model.graph
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(reversed(kept))
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in needed:
            del graph.initializer[at]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
