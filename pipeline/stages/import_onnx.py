"""Someone else's ONNX file, brought to the form that our own export has."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from tokenrt.backends.cpu import open_session
from tokenrt.bundle.fused import OPSET
from tokenrt.bundle.probe import probe_images
from tokenrt.errors import TokenrtError, check_input_limits
from tokenrt.graphs.canonical import canonicalise
from tokenrt.graphs.canonical.endings import to_scores
from tokenrt.graphs.canonical.ends import input_scaling, set_outputs, set_uint8_input
from tokenrt.graphs.groups import OpenGraph, close_graph
from tokenrt.graphs.nodes import lengths, prune
from tokenrt.graphs.protos import to_model
from tokenrt.pipeline.onnx_file import load_onnx
from tokenrt.pipeline.stages.answers import check_answers
from tokenrt.pipeline.stages.check import check_same
from tokenrt.pipeline.stated.facts import Normalisation
from tokenrt.preprocess import IMAGENET_MEAN
from tokenrt.types import Size

CHECKED_IMAGES = 4
OPSETS = range(11, 24)
UNSUPPORTED = {
    "QuantizeLinear": "is quantised already",
    "DynamicQuantizeLinear": "is quantised already",
    "DequantizeLinear": "is quantised already",
    "If": "has control flow",
    "Loop": "has control flow",
    "Scan": "has control flow",
}


@dataclass(frozen=True)
class Imported:
    model: onnx.ModelProto
    classes: int
    ends_in: str
    multi_label: bool
    adds_none: bool  # we added a last class, for pixels that are in none of the file's classes


def import_onnx(
    path: Path,
    normalisation: Normalisation,
    size: Size | None = None,
    task: Any = None,
    output: str | None = None,
    usual_size: Size | None = None,
) -> Imported:
    """`usual_size` is for a file that takes any size, when none is asked for."""
    inlined = onnx.inliner.inline_local_functions(load_onnx(path))
    graph = gs.import_onnx(_at_our_opset(inlined, path))
    size = _settle_input(graph, path, size, usual_size)
    graph.outputs = [_chosen_output(graph, path, output)]
    output = graph.outputs[0].name
    prune(graph)
    for tensor in (each for node in graph.nodes for each in node.outputs):
        tensor.shape = None  # the file's shapes may be stale, or use other names for the axes
    images, (graph_input,) = probe_images(size)[-CHECKED_IMAGES:], graph.inputs
    canonicalise(graph)
    _check_not_scaled_twice(graph, path, normalisation)
    rgb = (images[..., ::-1] / 255 - normalisation.mean) / normalisation.std
    outputs = _run_file(path, graph_input, output, rgb[..., ::-1] if normalisation.is_bgr else rgb)
    set_uint8_input(graph, normalisation.mean, normalisation.std, normalisation.is_bgr)
    _check_simplified(graph, images, outputs)
    scores, ending = to_scores(graph, outputs)
    found, classes = set_outputs(graph, scores, task, ending)
    is_independent = ending.kind == "independent probabilities" and lengths(scores)[1] > 1
    multi_label = is_independent and found == "classification"
    model = close_graph(OpenGraph(graph))
    check_answers(model, images, outputs, ending, multi_label)
    return Imported(model, classes, ending.kind, multi_label, is_independent and not multi_label)


def _chosen_output(graph: gs.Graph, path: Path, name: str | None) -> gs.Tensor:
    outputs = {each.name: each for each in graph.outputs}
    if name is None and len(outputs) == 1:
        return graph.outputs[0]
    if name not in outputs:
        raise TokenrtError(
            f"{path} has the outputs {', '.join(outputs)}, and a bundle gives one. "
            f"Choose it, as ONNX_OUTPUT={graph.outputs[0].name}."
        )
    return outputs[name]


def _check_not_scaled_twice(graph: gs.Graph, path: Path, normalisation: Normalisation) -> None:
    """Some graphs, such as Keras's EfficientNet, begin with a normalisation of their own."""
    gain, shift = input_scaling(graph)
    takes_bytes = ((gain > 1 / 300) & (gain < 1 / 50)).all()
    centres = shift.any() and np.allclose(-shift, gain * IMAGENET_MEAN, rtol=0.02, atol=0)
    if takes_bytes and min(normalisation.std) > 0.05:
        found, answer = f"divides its input by {1 / gain.mean():.0f}", "MEAN=0 STD=1/255"
    elif centres and any(normalisation.mean):
        found, answer = "subtracts ImageNet's mean", "MEAN=0 STD=1"
    else:
        return
    raise TokenrtError(
        f"{path} itself {found}, so by {normalisation.origin} it would be normalised twice. "
        f"Give {answer}."
    )


def _run_file(path: Path, graph_input: gs.Variable, output: str, images: np.ndarray) -> np.ndarray:
    """Run the unmodified file on normalised channel-last images, and return that output."""
    is_channel_first = graph_input.shape[1] == 3
    feed = (images.transpose(0, 3, 1, 2) if is_channel_first else images).astype(np.float32)
    model = load_onnx(path)
    model.ir_version = min(model.ir_version, 10)  # ONNX Runtime may be older than the exporter
    try:
        session = open_session(model)
        outputs = [session.run([output], {graph_input.name: each[None]})[0] for each in feed]
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise TokenrtError(f"{path} does not run: {str(error).splitlines()[0][:300]}") from error
    return np.concatenate(list(map(np.atleast_1d, outputs)))


def _check_simplified(graph: gs.Graph, images: np.ndarray, outputs: np.ndarray) -> None:
    """Compare with the file's outputs. Indices may flip at a tie, so they are checked later."""
    graph.outputs[0].name = "logits"
    prune(graph)
    if outputs.dtype.kind == "f" and (outputs % 1).any():
        content = to_model(graph.nodes, graph.inputs, graph.outputs).SerializeToString()
        check_same(content, images, outputs, "The simplified graph differs from the file's")


def _at_our_opset(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset not in OPSETS:
        raise TokenrtError(f"{path} is at opset {opset}. Export it at 13 to 21.")
    if opset < OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OPSET)
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise TokenrtError(f"Cannot raise {path} to opset {OPSET}: {error}") from error
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx"):
            raise TokenrtError(
                f"{path} has the custom op {node.domain}::{node.op_type}. Export without it."
            )
        if node.op_type in UNSUPPORTED:
            raise TokenrtError(
                f"{path} {UNSUPPORTED[node.op_type]}. Export the plain FP32 network."
            )
        # Later opsets only add types to the ops that we keep; these two are new or changed.
        if not onnx.defs.has(node.op_type, OPSET) or node.op_type == "GroupNormalization":
            raise TokenrtError(
                f"{path} has {node.op_type}, which opset {OPSET} lacks. Export at 17."
            )
    return model


def _settle_input(graph: gs.Graph, path: Path, size: Size | None, usual: Size | None) -> Size:
    shape = list(graph.inputs[0].shape or ()) if len(graph.inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]) or graph.inputs[0].dtype != np.float32:
        found = ", ".join(f"{each.dtype} {each.shape}" for each in graph.inputs)
        raise TokenrtError(f"{path} must take one FP32 batch of RGB images, but takes {found}.")
    sides = slice(2, 4) if shape[1] == 3 else slice(1, 3)
    own = [side if isinstance(side, int) and side > 0 else None for side in shape[sides]]
    size = size or ((own[0], own[1]) if own[0] and own[1] else usual)
    if not size:
        raise TokenrtError(f"{path} takes images of any size. Choose one with SIZE.")
    if any(side not in (None, wanted) for side, wanted in zip(own, size, strict=True)):
        raise TokenrtError(f"{path} takes only {own[0]}x{own[1]}. Leave SIZE out.")
    check_input_limits(size)
    if isinstance(shape[0], int) and shape[0] > 1:
        raise TokenrtError(
            f"{path} takes only batches of {shape[0]}. Export with 1, or a dynamic axis."
        )
    shape[0], shape[sides] = 1 if shape[0] == 1 else "batch", size
    graph.inputs[0].shape = shape
    return size
