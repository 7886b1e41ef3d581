"""Checks that a stage left the function as it was."""

import numpy as np
import onnx

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle.probe import logit_noise, logits_of, probe_images
from tokenrt.errors import TokenrtError
from tokenrt.types import Size

TOLERANCE = 1e-3


def check_images(size: Size) -> np.ndarray:
    return probe_images(size)[-2:]


def run_logits(content: bytes, images: np.ndarray) -> np.ndarray:
    """Run the images as one batch if the graph allows, since that exposes a wrong Reshape."""
    model = onnx.load_from_string(content)
    fixed = has_fixed_batch(model)
    backend = CpuBackend(model)
    return logits_of(backend.run, images) if fixed else backend.run(images, ["logits"])["logits"]


def check_same(content: bytes, images: np.ndarray, expected: np.ndarray, problem: str) -> None:
    if not np.isfinite(expected).all():
        raise TokenrtError("The network's outputs are not finite in FP32. Check the weights.")
    if not (noise := logit_noise(run_logits(content, images), expected)) <= TOLERANCE:
        raise TokenrtError(f"{problem} by {noise:.2%} of the logits' spread. Please report this.")


def has_fixed_batch(model: onnx.ModelProto) -> bool:
    return bool(model.graph.input[0].type.tensor_type.shape.dim[0].dim_value)


def input_size(model: onnx.ModelProto) -> Size:
    height, width = model.graph.input[0].type.tensor_type.shape.dim[1:3]
    return height.dim_value, width.dim_value
