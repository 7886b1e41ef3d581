"""What runs a bundle: TensorRT, our own kernels or ONNX Runtime, behind one interface."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

CONFIDENCE = "confidence"  # an optional output of a segmenter's whole-graph launch plan


class Backend(Protocol):
    name: str
    outputs: Sequence[str]  # all that it can give

    def run(
        self, images: np.ndarray, outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """(batch, height, width, 3) uint8 in; arrays that the caller owns out."""

    def close(self) -> None:
        """Free what it holds."""
