"""Reading and rewiring the nodes of a GraphSurgeon graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

LAYOUT_OPS = {"Reshape", "Transpose"}  # the canonical forms of ops that only rearrange a tensor


def is_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def is_among(tensor: gs.Tensor, tensors: Sequence[gs.Tensor]) -> bool:
    return any(tensor is each for each in tensors)


def producer(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    node = tensor.inputs[0] if tensor.inputs else None
    return node if node is not None and (not ops or node.op in ops) else None


def source(tensor: gs.Tensor, through: set[str] = LAYOUT_OPS) -> gs.Tensor:
    """The tensor that is reached by walking back over the ops in `through`."""
    while node := producer(tensor, *through):
        tensor = node.inputs[0]
    return tensor


def sole_reader(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """The only node that reads `tensor`, if any. The graph's output, `logits`, never has one."""
    if len(tensor.outputs) != 1 or tensor.name == "logits":
        return None
    return tensor.outputs[0] if not ops or tensor.outputs[0].op in ops else None


def constant_operand(node: gs.Node) -> tuple[gs.Tensor, np.ndarray] | None:
    """For a binary op with one constant: its other input, and that constant."""
    first, second = node.inputs[:2]
    if is_constant(second) and not is_constant(first):
        return first, second.values
    if is_constant(first) and not is_constant(second) and node.op in ("Add", "Mul"):
        return second, first.values
    return None


def epsilon_of(norm: gs.Node) -> float:
    return float(norm.attrs.get("epsilon", 1e-5))


def affine(node: gs.Node | None) -> tuple[gs.Tensor, np.ndarray, np.ndarray] | None:
    """(input, gain, shift), if the node computes `input * gain + shift` along one axis."""
    if node is None:
        return None
    if node.op == "BatchNormalization" and all(map(is_constant, node.inputs[1:])):
        gain, shift, mean, variance = (each.values.astype(np.float64) for each in node.inputs[1:])
        gain = gain / np.sqrt(variance + epsilon_of(node))
        return node.inputs[0], gain, shift - mean * gain
    if node.op in ("Add", "Mul") and (operand := constant_operand(node)):
        x, value = operand[0], np.atleast_1d(operand[1].squeeze())
        if value.ndim == 1:
            return (x, np.ones(1), value) if node.op == "Add" else (x, value, np.zeros(1))
    return None


def add_node(
    graph: gs.Graph, op: str, name: str, inputs: Sequence[gs.Tensor | np.ndarray], **attributes: Any
) -> gs.Variable:
    tensors = [
        each if isinstance(each, gs.Tensor) else gs.Constant(f"{name}.{at}", np.asarray(each))
        for at, each in enumerate(inputs)
    ]
    output = gs.Variable(f"{name}:0")
    graph.nodes.append(gs.Node(op, name, attributes, tensors, [output]))
    return output


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def replace_input(reader: gs.Node, old: gs.Tensor, new: gs.Tensor) -> None:
    reader.inputs = [new if each is old else each for each in reader.inputs]


def replace_tensor(graph: gs.Graph, old: gs.Tensor, new: gs.Tensor) -> None:
    """Make every reader of `old` read `new`. If `old` is a graph output, `new` takes its name."""
    if new.shape is None:  # its readers may be looked at before shapes are inferred again
        new.dtype, new.shape = old.dtype, old.shape
    for node in list(old.outputs):
        replace_input(node, old, new)
    for at, output in enumerate(graph.outputs):
        if output is old:
            old.name, new.name = f"{old.name}:replaced", old.name
            new.dtype, new.shape = old.dtype, old.shape
            graph.outputs[at] = new


def lengths(tensor: gs.Tensor) -> list[int]:
    """The shape at batch 1. An axis that grows with the batch is named `batch` or `3*batch`."""
    factors = (str(axis).split("*")[0] for axis in tensor.shape)
    return [int(factor) if factor.isdigit() else 1 for factor in factors]


def prune(graph: gs.Graph) -> None:
    """Drop what the outputs do not need, and put the rest in order."""
    graph.cleanup()
    graph.nodes = list(in_order(graph.nodes))


def nodes_between(sources: Sequence[gs.Tensor], output: gs.Tensor) -> list[gs.Node]:
    """The nodes that compute `output` from `sources` or from the graph's input, in order."""
    nodes: dict[int, gs.Node] = {}
    stack = [output]
    while stack:
        tensor = stack.pop()
        node = None if is_among(tensor, sources) else producer(tensor)
        if node is not None and id(node) not in nodes:
            nodes[id(node)] = node
            stack += node.inputs
    return list(in_order(list(nodes.values())))


def in_order(nodes: Sequence[gs.Node]) -> Iterator[gs.Node]:
    """A topological sort that otherwise keeps the given order, since names are numbered in it."""
    waiting = {id(node) for node in nodes}
    stack = list(reversed(nodes))
    while stack:
        node = stack[-1]
        sources = [each for tensor in node.inputs for each in tensor.inputs if id(each) in waiting]
        if sources:
            stack += reversed(sources)
        elif id(stack.pop()) in waiting:
            waiting.remove(id(node))
            yield node
