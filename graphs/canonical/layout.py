"""Rules that remove copies which do no work."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import group_of
from tokenrt.graphs.nodes import integers, is_constant, producer, replace_tensor, sole_reader


def drop_no_op(graph: gs.Graph, node: gs.Node) -> bool:
    if not node.inputs or len(node.outputs) > 1:
        return False
    x, y = node.inputs[0], node.outputs[0]
    same_shape = x.shape is not None and y.shape is not None and list(x.shape) == list(y.shape)
    backwards = (
        node.op == "Slice"
        and len(node.inputs) > 4
        and (not is_constant(node.inputs[4]) or (node.inputs[4].values < 0).any())
    )
    is_no_op = (
        node.op in ("Identity", "Dropout")
        or (node.op in ("Cast", "CastLike") and x.dtype == y.dtype)
        or (node.op in ("Reshape", "Expand", "Slice", "Split") and same_shape and not backwards)
        or (node.op == "Concat" and len(node.inputs) == 1)
        or (node.op == "Transpose" and _order(node) == sorted(_order(node)))
    )
    if is_no_op:
        replace_tensor(graph, y, x)
    return bool(is_no_op)


def only_element_to_reshape(graph: gs.Graph, node: gs.Node) -> bool:
    """`x[:, 0]` where that axis has one element."""
    if node.op != "Gather" or not is_constant(node.inputs[1]) or node.inputs[1].values.size != 1:
        return False
    x, axis = node.inputs[0], node.attrs.get("axis", 0)
    if x.dtype != np.float32 or axis < 1 or x.shape[axis] != 1:
        return False
    if not all(isinstance(each, int) for each in x.shape[1:]):
        return False
    node.op, node.attrs = "Reshape", {}
    node.inputs[1] = gs.Constant(f"{node.name}.1", integers(-1, *node.outputs[0].shape[1:]))
    return True


def merge_transposes(graph: gs.Graph, node: gs.Node) -> bool:
    first = producer(node.inputs[0], "Transpose") if node.op == "Transpose" else None
    if first is None or group_of(first):
        return False
    node.attrs["perm"] = [_order(first)[axis] for axis in _order(node)]
    node.inputs[0] = first.inputs[0]
    return True


def merge_reshapes(graph: gs.Graph, node: gs.Node) -> bool:
    first = producer(node.inputs[0], "Reshape") if node.op == "Reshape" else None
    if first is None or group_of(first) or not is_constant(node.inputs[1]):
        return False
    target = node.inputs[1].values
    keeps_batch = first.inputs[0].shape[0] == first.outputs[0].shape[0]
    if 0 in target[1:] or (0 in target and not keeps_batch):  # 0 copies an axis of the input
        return False
    node.inputs[0] = first.inputs[0]
    return True


def merge_duplicates(graph: gs.Graph, node: gs.Node) -> bool:
    """Two equal slices or views of one tensor become one."""
    if node.op not in ("Slice", "Reshape", "Transpose") or sole_reader(node.inputs[0]):
        return False
    for twin in node.inputs[0].outputs:
        if twin is node:
            break
        if not group_of(twin) and twin.outputs[0].outputs and _signature(twin) == _signature(node):
            replace_tensor(graph, node.outputs[0], twin.outputs[0])
            return True
    return False


def _signature(node: gs.Node) -> tuple[object, ...]:
    inputs = (each.values.tobytes() if is_constant(each) else each.name for each in node.inputs)
    return (node.op, dict(node.attrs), *inputs)


def _order(transpose: gs.Node) -> list[int]:
    if "perm" in transpose.attrs:
        return list(transpose.attrs["perm"])
    return list(reversed(range(len(transpose.inputs[0].shape))))


RULES = (drop_no_op, only_element_to_reshape, merge_transposes, merge_reshapes, merge_duplicates)
