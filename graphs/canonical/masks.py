"""Rules that remove an attention mask which hides nothing, as transformers' ViT exports one."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.nodes import is_constant, producer, replace_tensor, sole_reader, source


def drop_empty_mask(graph: gs.Graph, node: gs.Node) -> bool:
    if node.op != "Add" or not sole_reader(node.outputs[0], "Softmax"):
        return False
    logits, mask = node.inputs
    if (choice := producer(mask, "Where")) and _is_all(choice.inputs[0], True):
        mask = choice.inputs[1]
    if not _is_all(mask, 0) or list(logits.shape) != list(node.outputs[0].shape):
        return False
    replace_tensor(graph, node.outputs[0], logits)
    return True


def drop_nan_guard(graph: gs.Graph, node: gs.Node) -> bool:
    """`where(isnan(shares), 0, shares)` is for rows that a mask hides whole, so it needs a mask."""
    if node.op != "Where" or not (test := producer(node.inputs[0], "IsNaN")):
        return False
    shares = node.inputs[2]
    softmax = producer(shares, "Softmax")
    if test.inputs[0] is not shares or not softmax or not producer(softmax.inputs[0], "MatMul"):
        return False
    replace_tensor(graph, node.outputs[0], shares)
    return True


def _is_all(tensor: gs.Tensor, value: float) -> bool:
    tensor = source(tensor, {"Expand"})
    return is_constant(tensor) and bool(np.all(tensor.values == value))


RULES = (drop_empty_mask, drop_nan_guard)
