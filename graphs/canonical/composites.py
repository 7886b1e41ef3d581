"""Rules that rebuild GELU and LayerNorm from their parts. In parts, LayerNorm overflows in FP16."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.nodes import (
    add_node,
    constant_operand,
    is_constant,
    producer,
    replace_tensor,
    sole_reader,
)


def join_gelu(graph: gs.Graph, node: gs.Node) -> bool:
    """`x * (1 + erf(x / sqrt 2)) * 0.5` or its tanh form, with the three factors in any order."""
    if node.op not in ("Erf", "Tanh"):
        return False
    is_exact, before = node.op == "Erf", producer(node.inputs[0])
    x = _scaled_by(before, 2**-0.5) if is_exact else _under_tanh_gelu(before)
    add = sole_reader(node.outputs[0], "Add")
    if x is None or add is None or not _is_near(add, 1):
        return False
    y, halves, inputs = add.outputs[0], 0, 0  # how many factors of 0.5 and of x have been seen
    while (halves, inputs) != (1, 1):
        product = sole_reader(y, "Mul")
        if product is None:
            return False
        other = product.inputs[1 if product.inputs[0] is y else 0]
        is_half_x = _scaled_by(producer(other), 0.5) is x
        if not (other is x or is_half_x or _is_near(product, 0.5)):
            return False
        halves, inputs = halves + (other is not x), inputs + (other is x or is_half_x)
        y = product.outputs[0]
    kind = {} if is_exact else {"approximate": "tanh"}
    replace_tensor(graph, y, add_node(graph, "Gelu", f"{node.name}.gelu", [x], **kind))
    return True


def _under_tanh_gelu(node: gs.Node | None) -> gs.Tensor | None:
    """x, if the node computes `sqrt(2 / pi) * (x + 0.044715 * x ** 3)`."""
    inner = _scaled_by(node, (2 / np.pi) ** 0.5)
    if inner is None or not (add := producer(inner, "Add")):
        return None
    for x, term in (add.inputs, add.inputs[::-1]):
        cube = _scaled_by(producer(term), 0.044715)
        if cube is not None and _power_of(cube, x) == 3:
            return x
    return None


def _power_of(tensor: gs.Tensor, x: gs.Tensor) -> float:
    """The power to which `x` is raised in `tensor`, by Pow or by Muls; NaN if it is no power."""
    node = producer(tensor, "Pow", "Mul")
    if tensor is x or node is None:
        return 1 if tensor is x else np.nan
    if node.op == "Pow":
        return 3 if node.inputs[0] is x and _is_near(node, 3) else np.nan
    return sum(_power_of(each, x) for each in node.inputs)


def join_layer_norm(graph: gs.Graph, node: gs.Node) -> bool:
    """`(x - mean) / sqrt(variance + epsilon)` on the last axis, with its gain and shift."""
    root = producer(node.inputs[1], "Sqrt") if node.op == "Div" else None
    centre = root and producer(node.inputs[0], "Sub")
    add = root and producer(root.inputs[0], "Add")
    operand = constant_operand(add) if add else None
    if not centre or operand is None or operand[1].size != 1:
        return False
    x, squares = centre.inputs[0], _mean_of(operand[0])
    square = squares and producer(squares, "Pow", "Mul")
    if _mean_of(centre.inputs[1]) is not x or not square:
        return False
    twin = producer(square.inputs[0], "Sub")  # the variance may have its own `x - mean`
    is_square = _is_near(square, 2) if square.op == "Pow" else square.inputs[0] is square.inputs[1]
    if not is_square or not twin or twin.inputs[0] is not x or _mean_of(twin.inputs[1]) is not x:
        return False
    y, width = node.outputs[0], centre.inputs[0].shape[-1]
    parameters = [np.ones(width, np.float32), np.zeros(width, np.float32)]
    for at, op in enumerate(("Mul", "Add")):
        after = sole_reader(y, op)
        if after and (found := constant_operand(after)) and found[1].shape == (width,):
            parameters[at], y = found[1], after.outputs[0]
    name, epsilon = f"{node.name}.norm", operand[1].item()
    norm = add_node(graph, "LayerNormalization", name, [x, *parameters], axis=-1, epsilon=epsilon)
    replace_tensor(graph, y, norm)
    return True


def _mean_of(tensor: gs.Tensor) -> gs.Tensor | None:
    mean = producer(tensor, "ReduceMean")
    if mean is None or len(mean.inputs) < 2 or not is_constant(mean.inputs[1]):
        return None
    last = mean.inputs[1].values.tolist() in ([-1], [len(mean.inputs[0].shape) - 1])
    return mean.inputs[0] if last and mean.attrs.get("keepdims", 1) else None


def _is_near(node: gs.Node, value: float) -> bool:
    operand = constant_operand(node)
    return operand is not None and operand[1].size == 1 and abs(operand[1].item() - value) < 1e-5


def _scaled_by(node: gs.Node | None, factor: float) -> gs.Tensor | None:
    if node is None or node.op not in ("Mul", "Div") or not (operand := constant_operand(node)):
        return None
    return operand[0] if _is_near(node, factor if node.op == "Mul" else 1 / factor) else None


RULES = (join_gelu, join_layer_norm)
