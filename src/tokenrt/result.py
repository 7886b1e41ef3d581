"""What a model says about a frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.labels import display_name, first_indices
from tokenrt.preprocess import resize_mask
from tokenrt.types import Size

UNLABELLED = 255  # in a mask


@dataclass(frozen=True)
class Result:
    """One frame's answer. It owns its memory, so it stays valid after the next frame.

    A classifier's has `label`, `index`, `top`, `logits`, `probabilities` and `confidence`.
    A segmenter's has `mask` and `shares`, and also `probabilities` and `confidence` if they were
    asked for. Reading the other kind's raises `TokenrtError`.
    """

    labels: Sequence[str]
    output: np.ndarray  # logits, or a class map at the network's size
    frame_size: Size
    multi_label: bool = False
    repeats: Sequence[tuple[int, int]] = ()  # a class, and the first that has its label
    scores: np.ndarray | None = None  # a segmenter's logits, if they were asked for
    confidence_map: np.ndarray | None = None  # and its confidence, at the network's size
    bundle: str = ""  # the id of the bundle that gave it

    @property
    def is_mask(self) -> bool:
        return self.output.ndim == 2

    @property
    def logits(self) -> np.ndarray:
        """(classes,) FP32."""
        if self.is_mask:
            raise TokenrtError("A segmenter's result has a mask, not a label or logits.")
        return self.output

    @property
    def index(self) -> int:
        """The likeliest class, as an index into `labels`."""
        return int(self.ranking[0])

    @property
    def label(self) -> str:
        """The likeliest class's name."""
        return self.labels[self.index]

    @cached_property
    def probabilities(self) -> np.ndarray:
        """(classes,), or a segmenter's (classes, height, width) at the frame's size."""
        if not self.is_mask:
            return self._chances(self.logits)
        return np.stack([resize_mask(each, self.frame_size) for each in self._pixel_chances()])

    @cached_property
    def confidence(self) -> np.ndarray | float:
        """The chosen class's probability; a segmenter's is for each pixel of the frame."""
        if not self.is_mask:
            return float(self.probabilities[self.index])
        return resize_mask(self.small_confidence, self.frame_size)

    @cached_property
    def small_confidence(self) -> np.ndarray:
        if self.confidence_map is not None:
            return self.confidence_map.astype(np.float32)
        return np.take_along_axis(self._pixel_chances(), self.output[None], 0)[0]

    def top(self, count: int = 5) -> list[tuple[str, float]]:
        """The likeliest labels, with their probabilities."""
        return [(self.labels[at], float(self.probabilities[at])) for at in self.ranking[:count]]

    @cached_property
    def mask(self) -> np.ndarray:
        """uint8 class indices, at the frame's size."""
        if not self.is_mask:
            raise TokenrtError("A classifier's result has a label and logits, not a mask.")
        return resize_mask(self.output, self.frame_size)

    @cached_property
    def shares(self) -> dict[int, float]:
        """The share of the frame that each class present covers, and UNLABELLED."""
        counts = cv2.calcHist([self.output], [0], None, [256], [0, 256]).ravel()
        return {int(at): float(counts[at] / self.output.size) for at in np.flatnonzero(counts)}

    @cached_property
    def ranking(self) -> np.ndarray:
        """Class indices, from the likeliest."""
        order = np.lexsort((-self.logits, -self.probabilities))  # a sigmoid ties at 1
        return order[~np.isin(order, [at for at, _ in self.repeats])]

    def _pixel_chances(self) -> np.ndarray:
        if self.scores is None:
            raise TokenrtError(
                "A segmenter copies its confidence and probabilities only if asked: "
                "give confidence=True to predict, predict_batch or run."
            )
        return self._chances(
            np.stack([cv2.resize(x, self.output.shape[::-1]) for x in self.scores])
        )

    def _chances(self, logits: np.ndarray) -> np.ndarray:
        if self.multi_label:
            chances = 0.5 + 0.5 * np.tanh(logits / 2)
            if self.is_mask:  # its last class is `none`
                chances[-1] = 1 - chances[:-1].max(0)
        else:
            chances = np.exp(logits - logits.max(0))
            chances /= chances.sum(0)
        merged = np.maximum if self.multi_label else np.add
        for at, first in self.repeats:
            chances[first], chances[at] = merged(chances[first], chances[at]), 0
        return np.asarray(chances)


class ResultMaker:
    """Turns a network's outputs into results. Labels that repeat are one class."""

    def __init__(self, labels: Sequence[str], multi_label: bool, bundle: str = "") -> None:
        self.labels = list(map(display_name, labels))
        self._multi_label, self._bundle = multi_label, bundle
        firsts = first_indices(labels)
        self.repeats = [(at, first) for at, first in enumerate(firsts) if at != first]
        self.merged = np.arange(256, dtype=np.uint8)  # each class in a mask, as its label's first
        self.merged[: len(firsts)] = firsts[:256]

    def __call__(self, output: np.ndarray, frame_size: Size) -> Result:
        """`output` is one image's logits, or its class map."""
        if output.ndim == 2:
            output = output.astype(np.uint8, copy=False)
            if self.repeats:
                output = cv2.LUT(output, self.merged)
        return Result(
            self.labels, output, frame_size, self._multi_label, self.repeats, bundle=self._bundle
        )
