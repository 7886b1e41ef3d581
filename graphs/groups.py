"""A graph with its fused ops opened into groups of standard nodes, and closed again.

Calibration works on the open form, so a layer is quantised by one piece of code wherever it is.
A node in a group is named `layer@group/role`, where `layer` may be empty.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from tokenrt.bundle.fused import DOMAIN, fused_nodes, inline
from tokenrt.graphs.nodes import add_node, prune
from tokenrt.graphs.protos import describe, infer_shapes, to_model

LARGE_GRAPH_BYTES = 100_000_000


@dataclass
class Group:
    kind: str
    attributes: dict[str, Any]
    inputs: list[gs.Tensor]
    replaces: list[str] = field(default_factory=list)  # the exported nodes' names


@dataclass
class OpenGraph:
    graph: gs.Graph
    groups: dict[str, Group] = field(default_factory=dict)

    @contextmanager
    def rewiring(self) -> Iterator[None]:
        """Keep each group's list of inputs up to date while the nodes that feed it are replaced."""
        readers = {
            name: [_reader_in(name, tensor) for tensor in group.inputs]
            for name, group in self.groups.items()
        }
        yield
        for name, places in readers.items():
            self.groups[name].inputs = [node.inputs[at] for node, at in places]


@dataclass
class Definition:
    """Writes one fused op in standard nodes. Each has a role, which also names its constants."""

    graph: gs.Graph
    name: str

    def node(
        self,
        op: str,
        role: str,
        *inputs: gs.Tensor | np.ndarray,
        layer: str = "",
        **attributes: Any,
    ) -> gs.Variable:
        """`layer` is the exported node that this one stands for; ranges are stored under it."""
        output = add_node(self.graph, op, f"{self.name}/{role}", inputs, **attributes)
        output.inputs[0].name = f"{layer}@{self.name}/{role}"
        return output

    def constant(self, name: str, value: np.ndarray) -> gs.Constant:
        return gs.Constant(f"{self.name}/{name}", np.ascontiguousarray(value, np.float32))


def layer_of(node: gs.Node) -> str:
    return str(node.name.split("@")[0] or node.name)


def group_of(node: gs.Node | onnx.NodeProto) -> str:
    return str(node.name.partition("@")[2].partition("/")[0])


def role_of(node: gs.Node | onnx.NodeProto) -> str:
    return str(node.name.partition("/")[2])


def _reader_in(group: str, tensor: gs.Tensor) -> tuple[gs.Node, int]:
    """A node of the group that reads `tensor`, and which of its inputs that is."""
    node = next(each for each in tensor.outputs if group_of(each) == group)
    return node, next(at for at, each in enumerate(node.inputs) if each is tensor)


def add_beside(
    graph: gs.Graph,
    node: gs.Node,
    op: str,
    suffix: str,
    *inputs: gs.Tensor | np.ndarray,
    **attributes: Any,
) -> gs.Variable:
    """A new node that is named after `node`, and is in its group."""
    output = add_node(graph, op, f"{prefix_of(node)}.{suffix}", inputs, **attributes)
    if group_of(node):
        output.inputs[0].name = f"@{output.inputs[0].name}"
    return output


def prefix_of(node: gs.Node) -> str:
    """What the names of a node's constants start with."""
    return str(node.name.rpartition("@")[2])


def open_graph(content: bytes) -> OpenGraph:
    if len(content) > LARGE_GRAPH_BYTES:  # earlier graphs are cycles, and each holds its weights
        gc.collect()
    model = onnx.load_from_string(content)
    fused = fused_nodes(model)
    inputs = {node.name: list(node.input) for node in model.graph.node if node.name in fused}
    replaced = {each.overload: each.doc_string.split() for each in model.functions}
    inline(model)
    graph = gs.import_onnx(model)
    infer_shapes(graph)
    tensors = graph.tensors()
    groups = {}
    for name, node in fused.items():
        variables = [tensors[each] for each in inputs[name][: len(node.inputs)]]
        groups[name] = Group(node.kind, node.attributes, variables, replaced[name])
    return OpenGraph(graph, groups)


def close_graph(opened: OpenGraph) -> onnx.ModelProto:
    """Each group becomes one node, with a local function as its definition."""
    graph = opened.graph
    prune(graph)
    model = to_model(graph.nodes, graph.inputs, graph.outputs)
    members: dict[str, list[onnx.NodeProto]] = {name: [] for name in opened.groups}
    last = {group_of(node): node.name for node in model.graph.node}
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        name = group_of(node)
        if name not in members:
            nodes.append(node)
            continue
        members[name].append(node)
        if node.name == last[name]:
            nodes.append(_outline(model, name, opened.groups[name], members[name], constants))
    used = {name for node in nodes for name in node.input} - {each.name for each in graph.outputs}
    visible = {
        each.name: each for node in graph.nodes for each in node.outputs if each.name in used
    }
    closed = helper.make_graph(
        nodes,
        "tokenrt",
        model.graph.input,
        model.graph.output,
        [tensor for name, tensor in constants.items() if name in used],
        value_info=[describe(each) for each in visible.values() if each.dtype is not None],
    )
    opsets = [*model.opset_import, helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(closed, ir_version=10, opset_imports=opsets, functions=model.functions)


def _outline(
    model: onnx.ModelProto,
    name: str,
    group: Group,
    members: list[onnx.NodeProto],
    constants: dict[str, onnx.TensorProto],
) -> onnx.NodeProto:
    """Add the group's function to the model, and return the node that calls it."""
    read = sorted({each for node in members for each in node.input if each in constants})
    # Shapes and zero points belong to the definition; the kernels take all the rest.
    fixed = [
        each
        for each in read
        if constants[each].data_type == onnx.TensorProto.INT64 or each.endswith("_zero")
    ]
    variables = [tensor.name for tensor in group.inputs]
    inputs = variables + [each for each in read if each not in fixed]
    output = members[-1].output[0]
    boundary = {each: f"input{at}" for at, each in enumerate(variables)} | {output: "output"}

    def local_names(names: Any) -> list[str]:
        return [boundary.get(each, each.removeprefix(f"{name}/")) for each in names]

    body = [
        helper.make_node("Constant", [], [local], f"@{local}", value=constants[each])
        for each, local in zip(fixed, local_names(fixed), strict=True)
    ]
    for node in members:
        node.input[:], node.output[:] = local_names(node.input), local_names(node.output)
        node.name = node.name.replace(f"@{name}/", "@")
    function = helper.make_function(
        DOMAIN,
        group.kind,
        local_names(inputs),
        ["output"],
        [*body, *members],
        model.opset_import,
        list(group.attributes),
        doc_string=" ".join(group.replaces),
        overload=name,
    )
    model.functions.append(function)
    return helper.make_node(
        group.kind, inputs, [output], name, domain=DOMAIN, overload=name, **group.attributes
    )
