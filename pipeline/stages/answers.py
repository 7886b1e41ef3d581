"""Checks that an imported graph, with our input and outputs, answers as the user's file does."""

import cv2
import numpy as np
import onnx

from tokenrt.backends.cpu import CpuBackend
from tokenrt.errors import TokenrtError
from tokenrt.graphs.canonical.endings import Ending
from tokenrt.preprocess import resize_mask
from tokenrt.result import Result

PROBABILITY_SLACK = 3e-3
WRONG_PIXELS = 0.005  # the share of pixels that may differ, as near ties can flip


def check_answers(
    model: onnx.ModelProto,
    images: np.ndarray,
    outputs: np.ndarray,
    ending: Ending,
    multi_label: bool,
) -> None:
    backend = CpuBackend(onnx.ModelProto.FromString(model.SerializeToString()))
    for image, expected in zip(images, ending.arranged(outputs), strict=True):
        actual = backend.run(image[None])
        if "mask" in actual:
            agrees = _masks_agree(actual["mask"][0].astype(np.uint8), _classes(expected, ending))
        elif ending.kind == "class indices":
            agrees = actual["logits"].argmax() == round(expected.item())
        else:
            result = Result([], actual["logits"][0], image.shape[:2], multi_label)
            wanted = _probabilities(expected, ending)
            agrees = np.allclose(result.probabilities, wanted, 0, PROBABILITY_SLACK)
        if not agrees:
            raise TokenrtError(
                f"The file's output was read as {ending.kind}, and then gives other answers than "
                "the file does. Export it so that it ends in its last layer's logits."
            )


def _probabilities(values: np.ndarray, ending: Ending) -> np.ndarray:
    if ending.kind != "logits":
        return np.array([1 - values[0], values[0]]) if len(values) == 1 else values
    logits = np.r_[0, values] if len(values) == 1 else values
    odds = np.exp(logits - logits.max())
    return np.asarray(odds / odds.sum())


def _classes(values: np.ndarray, ending: Ending) -> np.ndarray:
    if ending.kind == "class indices":
        return np.rint(values[0]).astype(np.uint8)
    if len(values) == 1:
        return (values[0] > (0 if ending.kind == "logits" else 0.5)).astype(np.uint8)
    none = (values.max(0) < 0.5) & (ending.kind == "independent probabilities")
    return np.where(none, len(values), values.argmax(0)).astype(np.uint8)


def _masks_agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Where the sizes differ, edges may be drawn either way, so only the insides count."""
    compared = np.ones(actual.shape, bool)
    if actual.shape != expected.shape:
        small, size = sorted((actual, expected), key=np.size)[0], max(actual.shape, expected.shape)
        edges = cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        edges, actual, expected = (resize_mask(each, size) for each in (edges, actual, expected))
        compared = edges == 0
    return bool(np.sum(compared & (actual != expected)) <= WRONG_PIXELS * compared.sum())
