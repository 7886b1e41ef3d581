"""Rules that leave one way to write a product, and fold constants into weights."""

from itertools import chain

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import group_of
from tokenrt.graphs.nodes import (
    add_node,
    affine,
    constant_operand,
    integers,
    is_constant,
    lengths,
    producer,
    replace_tensor,
    sole_reader,
)


def gemm_to_matmul(graph: gs.Graph, node: gs.Node) -> bool:
    if node.op != "Gemm" or node.attrs.get("transA") or not all(map(is_constant, node.inputs[1:])):
        return False
    weight = node.inputs[1].values * np.float32(node.attrs.get("alpha", 1))
    weight = np.ascontiguousarray(weight.T if node.attrs.get("transB") else weight)
    name, node.name = node.name, f"{node.name}.replaced"
    product = y = add_node(graph, "MatMul", f"{name}.product", [node.inputs[0], weight])
    product.inputs[0].name = name
    if len(node.inputs) > 2:
        bias = node.inputs[2].values * np.float32(node.attrs.get("beta", 1))
        y = add_node(graph, "Add", f"{name}.add", [y, bias])
    replace_tensor(graph, node.outputs[0], y)
    return True


def einsum_to_matmul(graph: gs.Graph, node: gs.Node) -> bool:
    equation = node.attrs.get("equation", "").replace(" ", "")
    if node.op != "Einsum" or len(node.inputs) != 2 or "." in equation or "->" not in equation:
        return False
    left, right, out = equation.replace("->", ",").split(",")
    shared = [axis for axis in out if axis in left and axis in right]
    summed = [axis for axis in left if axis in right and axis not in out]
    rows = [axis for axis in out if axis not in right]
    columns = [axis for axis in out if axis not in left]
    size = dict(zip(left + right, [*node.inputs[0].shape, *node.inputs[1].shape], strict=True))
    if not shared and not isinstance(size[out[0]], int):  # one side is the same for all images
        rows, columns = ([axis for axis in side if axis != out[0]] for side in (rows, columns))
        shared = [out[0]]
    # Each operand's axes, grouped as MatMul wants them: the batch axes, then the matrix's two.
    plans = [
        (left, [axis for axis in shared if axis in left], rows, summed),
        (right, [axis for axis in shared if axis in right], summed, columns),
    ]
    is_static = all(isinstance(size[axis], int) for axis in (*rows, *summed, *columns))
    places_all_axes = all(sorted(chain(*groups)) == sorted(axes) for axes, *groups in plans)
    if not (summed and is_static and places_all_axes):
        return False
    sides = []
    for at, (axes, lead, *groups) in enumerate(plans):
        tensor = node.inputs[at]
        order = [axes.index(axis) for axis in chain(lead, *groups)]
        merged = [int(np.prod([size[axis] for axis in group])) for group in groups]
        if is_constant(tensor):
            values = tensor.values.transpose(order)
            sides.append(np.ascontiguousarray(values.reshape(*values.shape[: len(lead)], *merged)))
        else:
            tensor = add_node(graph, "Transpose", f"{node.name}.order{at}", [tensor], perm=order)
            shape = integers(*[0] * len(lead), *merged)
            sides.append(add_node(graph, "Reshape", f"{node.name}.merge{at}", [tensor, shape]))
    y = add_node(graph, "MatMul", f"{node.name}.product", sides)
    shape = integers(*[0] * len(shared), *(size[axis] for axis in rows + columns))
    y = add_node(graph, "Reshape", f"{node.name}.unmerge", [y, shape])
    order = [(shared + rows + columns).index(axis) for axis in out]
    y = add_node(graph, "Transpose", f"{node.name}.order", [y], perm=order)
    replace_tensor(graph, node.outputs[0], y)
    return True


def divide_to_multiply(graph: gs.Graph, node: gs.Node) -> bool:
    if node.op != "Div" or not is_constant(node.inputs[1]) or node.inputs[1].dtype != np.float32:
        return False
    node.op, node.inputs[1].values = "Mul", np.asarray(1 / node.inputs[1].values)
    return True


def fold_into_convolution(graph: gs.Graph, node: gs.Node) -> bool:
    """BatchNorm, or a per-channel factor or offset, after a convolution."""
    step = affine(node)
    conv = _foldable(step[0], "Conv") if step else None
    if step is None or conv is None:
        return False
    weight = conv.inputs[1].values
    if (operand := constant_operand(node)) and node.op != "BatchNormalization":
        aligned = (1,) * (weight.ndim - operand[1].ndim) + operand[1].shape
        if aligned[1] != operand[1].size or len(aligned) != weight.ndim:
            return False
    _, gain, shift = step
    bias = conv.inputs[2].values if len(conv.inputs) > 2 else np.zeros(len(weight))
    folded = ((weight.T * gain).T, bias * gain + shift)
    conv.inputs = conv.inputs[:1] + [
        gs.Constant(f"{conv.name}.{at}", np.ascontiguousarray(value, np.float32))
        for at, value in enumerate(folded, 1)
    ]
    replace_tensor(graph, node.outputs[0], conv.outputs[0])
    return True


def fold_into_matmul(graph: gs.Graph, node: gs.Node) -> bool:
    """A scalar factor after a MatMul, or a second matrix if merging the two adds no weights."""
    operand = constant_operand(node) if node.op in ("Mul", "MatMul") else None
    first = _foldable(operand[0], "MatMul") if operand else None
    if operand is None or first is None or len(first.inputs[1].shape) != 2:
        return False
    weight, value = first.inputs[1].values, operand[1]
    if node.op == "Mul" and value.size == 1 and lengths(node.outputs[0]) == lengths(operand[0]):
        weight = weight * value.item()
    elif node.op == "MatMul" and value.ndim == 2:
        if len(weight) * value.shape[1] > weight.size + value.size:
            return False
        weight = weight @ value
        first.outputs[0].shape = node.outputs[0].shape
    else:
        return False
    first.inputs[1].values = weight.astype(np.float32)
    replace_tensor(graph, node.outputs[0], first.outputs[0])
    return True


def _foldable(tensor: gs.Tensor, op: str) -> gs.Node | None:
    node = producer(tensor, op)
    if node is None or group_of(node) or not sole_reader(tensor):
        return None
    return node if all(map(is_constant, node.inputs[1:])) else None


RULES = (
    gemm_to_matmul,
    einsum_to_matmul,
    divide_to_multiply,
    fold_into_convolution,
    fold_into_matmul,
)
