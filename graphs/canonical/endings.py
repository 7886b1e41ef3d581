"""Finds what an imported graph's output holds, and recovers logits from it."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from tokenrt.errors import TokenrtError
from tokenrt.graphs.nodes import (
    LAYOUT_OPS,
    add_node,
    constant_operand,
    integers,
    is_constant,
    lengths,
    producer,
    replace_tensor,
    source,
)
from tokenrt.graphs.protos import infer_shapes

# After these, a probability is still one, and so is a logit.
CARRIERS = LAYOUT_OPS | {"Resize", "Cast", "Clip", "Slice", "Gather", "ReduceMean", "ReduceMax"}
CARRIERS |= {"AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool"}
ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
LINEAR = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "BatchNormalization"}
SLACK = 1e-3

Kind = Literal["logits", "probabilities", "independent probabilities", "class indices"]


@dataclass(frozen=True)
class Ending:
    """How the file's own output is to be read."""

    kind: Kind = "logits"
    scale: float = 1.0  # the output is a probability or an index times this
    classes_last: bool = False

    def arranged(self, output: np.ndarray) -> np.ndarray:
        """As (batch, classes) or (batch, classes, height, width); indices have one channel."""
        values = output.astype(np.float64) / self.scale
        if values.ndim < 4:
            is_map = values.ndim == 3 and min(values.shape[1:]) > 1
            return values[:, None] if is_map else values.reshape(len(values), -1)
        values = np.moveaxis(values, 3, 1) if self.classes_last else values
        return values[:, :, 0, 0] if values.shape[2:] == (1, 1) else values


def to_scores(graph: gs.Graph, sample: np.ndarray) -> tuple[gs.Tensor, Ending]:
    """Logits with the classes on axis 1, and how to read the output. `sample` is one such output.

    A map's logits need only rank its classes, and be 0 at the threshold between yes and no.
    """
    output = graph.outputs[0]
    last, scale, is_clipped = _origin(output)
    ending = Ending("logits", 1.0, _has_classes_last(graph, output))
    if last and last.op in ("ArgMax", "Greater", "GreaterOrEqual"):
        return _before_indices(graph, last), replace(ending, kind="class indices", scale=scale)
    if sample.dtype.kind != "f" and scale == 1:
        raise TokenrtError(
            f"The graph ends in {sample.dtype} values that no ArgMax made. Export it without its "
            "last step, so that it ends in logits or probabilities."
        )
    op = last.op if last else ""
    values = replace(ending, scale=scale).arranged(sample)
    if op == "LogSoftmax" or (_is_linear(output) and not is_clipped):
        return _arranged(graph, _without_activation(graph, output), ending), ending
    if values.min() < -SLACK or values.max() > 1 + SLACK:
        if op in ACTIVATIONS or (values.shape[1] == 1 and values.min() >= 0):
            raise TokenrtError(
                f"The graph's output runs from {sample.min():.3g} to {sample.max():.3g}, and is "
                "neither a logit nor a probability. Export it so that it ends in one."
            )
        return _arranged(graph, output, ending), ending
    is_map, sum_is_one = values.ndim == 4, np.allclose(values.sum(1), 1, atol=SLACK)
    is_exclusive = op != "Sigmoid" and (sum_is_one or (is_map and op != "HardSigmoid"))
    is_choice = is_exclusive and values.shape[1] > 1
    kind: Kind = "probabilities" if is_choice else "independent probabilities"
    ending = replace(ending, kind=kind, scale=scale)
    logits = _without_activation(graph, output)
    if logits is not output or _origin(output)[0] is not last:  # an activation was removed
        return _arranged(graph, logits, ending), ending
    return _from_probabilities(graph, _arranged(graph, output, ending), ending, is_map), ending


def _origin(tensor: gs.Tensor) -> tuple[gs.Node | None, float, bool]:
    """Walk back over CARRIERS and scalar factors above 1.

    Returns the node that is reached, the factors' product, and whether a Clip cut off negatives.
    """
    scale, is_clipped = 1.0, False
    while node := producer(tensor):
        operand = constant_operand(node) if node.op == "Mul" else None
        if operand and operand[1].size == 1 and operand[1].item() > 1:
            tensor, scale = operand[0], scale * operand[1].item()
        elif node.op in CARRIERS and not is_constant(node.inputs[0]):
            low = node.inputs[1] if node.op == "Clip" and len(node.inputs) > 1 else None
            is_clipped |= low is not None and is_constant(low) and bool(low.values >= 0)
            tensor = node.inputs[0]
        else:
            break
    return node, scale, is_clipped


def _is_linear(tensor: gs.Tensor) -> bool:
    node, _, is_clipped = _origin(tensor)
    if node is None or is_clipped:
        return False
    joins = node.op in ("Add", "Sub", "Mul", "Concat")
    return node.op in LINEAR or (joins and any(map(_is_linear, node.inputs)))


def _without_activation(graph: gs.Graph, tensor: gs.Tensor) -> gs.Tensor:
    """Remove the final activation, if only changes of layout follow it."""
    if not (last := producer(source(tensor), *ACTIVATIONS)):
        return tensor
    if last.outputs[0] is tensor:
        return last.inputs[0]
    replace_tensor(graph, last.outputs[0], last.inputs[0])
    return tensor


def _before_indices(graph: gs.Graph, last: gs.Node) -> gs.Tensor:
    x = last.inputs[0]
    if last.op == "ArgMax":
        axis = last.attrs.get("axis", 0) % len(x.shape)
        return _arranged(graph, _without_activation(graph, x), Ending(classes_last=axis == 3))
    limit = last.inputs[1]
    x = _arranged(graph, x, Ending(classes_last=_has_classes_last(graph, x)))
    if not is_constant(limit) or limit.values.size != 1 or lengths(x)[1] != 1:
        raise TokenrtError(
            "The graph ends in several yes-or-no answers. Export it without that step."
        )
    return _add_shaped(graph, "Sub", "result.above", [x, limit.values.reshape(())])


def _from_probabilities(graph: gs.Graph, x: gs.Tensor, ending: Ending, is_map: bool) -> gs.Tensor:
    def node(op: str, role: str, *inputs: gs.Tensor | float) -> gs.Tensor:
        given = [np.array(each, np.float32) if isinstance(each, float) else each for each in inputs]
        return _add_shaped(graph, op, f"result.{role}", given)

    x = x if ending.scale == 1 else node("Mul", "unscaled", x, 1 / ending.scale)
    if ending.kind == "probabilities":
        return x if is_map else node("Log", "log", node("Max", "floor", x, 1e-6))
    if is_map:
        return node("Sub", "above", x, 0.5)
    # FP16 cannot tell a probability much nearer to 1 from 1.
    sides = {"yes": x, "no": node("Sub", "not", 1.0, x)}
    yes, no = (node("Log", n, node("Max", f"{n}.floor", p, SLACK)) for n, p in sides.items())
    return node("Sub", "odds", yes, no)


def _has_classes_last(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    """A map has the input's aspect ratio, which shows which axes are its height and width."""
    shape = lengths(tensor)
    if len(shape) != 4 or shape[2:] == [1, 1]:
        return False
    return _aspect_error(graph, shape[1:3]) < _aspect_error(graph, shape[2:]) - 0.1


def _aspect_error(graph: gs.Graph, sides: list[int]) -> float:
    """How far the aspect ratio of (height, width) is from the input's, as a logarithm."""
    down, across = np.divide(graph.inputs[0].shape[1:3], sides)
    return float(abs(np.log(down / across)))


def _arranged(graph: gs.Graph, x: gs.Tensor, ending: Ending) -> gs.Tensor:
    """`Ending.arranged`, as nodes."""
    shape = lengths(x)
    if x.dtype != np.float32:
        x = _add_shaped(graph, "Cast", "result.float", [x], to=TensorProto.FLOAT)
    if ending.classes_last:
        return _add_shaped(graph, "Transpose", "result.channels_first", [x], perm=[0, 3, 1, 2])
    is_map = len(shape) == 3 and min(shape[1:]) > 1
    if len(shape) == 1 or (is_map and _aspect_error(graph, shape[1:]) < 0.1):
        return _add_shaped(graph, "Reshape", "result.one_channel", [x, integers(-1, 1, *shape[1:])])
    return x


def _add_shaped(
    graph: gs.Graph, op: str, name: str, inputs: list, **attributes: object
) -> gs.Tensor:
    output = add_node(graph, op, name, inputs, **attributes)
    infer_shapes(graph)
    return output
