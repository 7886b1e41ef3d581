"""A graph's two ends: BGR uint8 pixels in; logits, and for a segmenter a class map, out."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from tokenrt.errors import TokenrtError
from tokenrt.graphs.canonical.endings import Ending
from tokenrt.graphs.nodes import (
    LAYOUT_OPS,
    add_node,
    constant_operand,
    integers,
    is_constant,
    lengths,
    producer,
    prune,
    replace_tensor,
    sole_reader,
)
from tokenrt.graphs.protos import infer_shapes
from tokenrt.types import Task

MOST_MASK_CLASSES = 255


def set_uint8_input(
    graph: gs.Graph, mean: Sequence[float], std: Sequence[float], is_bgr: bool = False
) -> None:
    """Make the input BGR uint8. `mean` and `std` are RGB; `is_bgr` says that the graph took BGR."""
    (normalised,) = graph.inputs
    channels_first = normalised.shape[1] == 3
    batch, *size = np.delete(np.array(normalised.shape, object), 1 if channels_first else 3)
    images = gs.Variable("images", np.uint8, [batch, *size, 3])
    for reader in [each for each in normalised.outputs if each.op == "Shape"]:
        if reader.name.endswith(".shape"):  # added by `freeze_shapes`, to read only the batch
            reader.inputs = [images]
    by_channel = (3, 1, 1) if channels_first else (3,)
    offset, spread = (
        255 * np.flip(each).astype(np.float32).reshape(by_channel) for each in (mean, std)
    )
    x = add_node(graph, "Cast", "pixels.float", [images], to=TensorProto.FLOAT)
    if channels_first:
        x = add_node(graph, "Transpose", "pixels.channels_first", [x], perm=[0, 3, 1, 2])
    x = add_node(graph, "Sub", "pixels.centre", [x, offset])
    first = sole_reader(normalised, "Conv")
    if first and is_constant(first.inputs[1]) and first.attrs.get("group", 1) == 1:
        # A power of two keeps these weights clear of FP16's subnormals, and costs no accuracy.
        x = add_node(graph, "Mul", "pixels.scale", [x, np.array(1 / 64, np.float32)])
        weight = first.inputs[1].values
        first.inputs[1].values = (weight if is_bgr else weight[:, ::-1]) * (64 / spread)
    else:
        x = add_node(graph, "Mul", "pixels.scale", [x, 1 / spread])
        if not is_bgr:
            axis = 1 if channels_first else 3
            x = add_node(graph, "Gather", "pixels.to_rgb", [x, integers(2, 1, 0)], axis=axis)
    replace_tensor(graph, normalised, x)
    graph.inputs = [images]


def input_scaling(graph: gs.Graph) -> tuple[np.ndarray, np.ndarray]:
    """The gain and the shift that the graph applies to its input before any layer."""
    tensor, gain, shift = graph.inputs[0], np.ones(1), np.zeros(1)
    while node := sole_reader(tensor, "Add", "Sub", "Mul", "Div", "Cast", *LAYOUT_OPS):
        if node.op in ("Add", "Sub", "Mul", "Div"):
            if not (operand := constant_operand(node)) or operand[1].size not in (1, 3):
                break
            value = operand[1].ravel()
            if node.op in ("Add", "Sub"):
                shift = shift + (value if node.op == "Add" else -value)
            else:
                factor = value if node.op == "Mul" else 1 / value
                gain, shift = gain * factor, shift * factor
        tensor = node.outputs[0]
    return gain, shift


def set_outputs(
    graph: gs.Graph, scores: gs.Tensor, task: Task | None, ending: Ending
) -> tuple[Task, int]:
    """Make the outputs from `scores`. Returns the task that their shape shows, and the classes."""
    graph.outputs[0].name = "network:scores"
    shape = lengths(scores)
    is_map = len(shape) == 4 and shape[2] * shape[3] > 1
    found: Task = "segmentation" if is_map else "classification"
    if task not in (None, found) or len(shape) < 2 or (not is_map and np.prod(shape) != shape[1]):
        raise TokenrtError(
            f"The graph's first output is {scores.shape}{f', and TASK is {task}' if task else ''}. "
            "A classifier gives (batch, classes), and a segmenter (batch, classes, height, width)."
        )
    if shape[1] == 1:  # one logit: the odds of the second class
        halves = np.array([-0.5, 0.5], np.float32).reshape(2, *[1] * (len(shape) - 2))
        scores, shape[1] = add_node(graph, "Mul", "result.two_classes", [scores, halves]), 2
    elif is_map and ending.kind == "independent probabilities":  # add a last class for "none"
        pads = integers(0, 0, 0, 0, 0, 1, 0, 0)
        scores, shape[1] = add_node(graph, "Pad", "result.none", [scores, pads]), shape[1] + 1
    graph.outputs = [scores]
    if is_map:
        if shape[1] > MOST_MASK_CLASSES:
            raise TokenrtError(
                f"The graph has {shape[1]} classes; a mask holds {MOST_MASK_CLASSES}."
            )
        graph.outputs = _logits_and_mask(graph, scores, shape[2:], ending)
    elif len(shape) > 2:
        flat = add_node(graph, "Reshape", "result.flat", [scores, integers(-1, shape[1])])
        graph.outputs = [flat]
    graph.outputs[0].name = "logits"
    prune(graph)
    infer_shapes(graph)
    return found, shape[1]


def _logits_and_mask(
    graph: gs.Graph, scores: gs.Tensor, size: list[int], ending: Ending
) -> list[gs.Tensor]:
    """The logits are output before they are upsampled, since only the probe reads them."""
    resize = producer(scores, "Resize")
    logits = resize.inputs[0] if resize else scores
    zoom = np.divide(graph.inputs[0].shape[1:3], size)
    if (zoom > 1).all() and not (zoom % 1).any() and ending.kind != "class indices":
        inputs = [scores, gs.Variable.empty(), np.array([1, 1, *zoom], np.float32)]
        scores = add_node(graph, "Resize", "result.enlarge", inputs, mode="linear")
    classes = add_node(graph, "ArgMax", "result.classes", [scores], axis=1, keepdims=0)
    mask = add_node(graph, "Cast", "result.mask", [classes], to=TensorProto.INT32)
    mask.name = "mask"
    return [logits, mask]
