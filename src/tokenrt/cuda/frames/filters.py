"""OpenCV's and Pillow's resizing as filters along each axis, with the halvings folded in.

So the GPU reads a frame once where the CPU takes several passes. It rounds less often, and so
differs from the CPU by up to a grey level, and on rare pixels by two.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tokenrt.preprocess import Fit, Interpolation, crop_steps, letterbox_place, resize_steps
from tokenrt.types import Size


@dataclass(frozen=True)
class Filter:
    """A 1-D resampling. Each output is a weighted sum of consecutive inputs, all in bounds."""

    firsts: np.ndarray  # (outputs,): the index of each output's first input
    weights: np.ndarray  # (taps, outputs)

    @classmethod
    def of(cls, indices: np.ndarray, weights: np.ndarray, length: int) -> "Filter":
        """From (taps, outputs) arrays. Indices may repeat, and weights may be zero."""
        firsts = np.where(weights != 0, indices, length - 1).min(0).astype(int)
        offsets = np.where(weights != 0, indices, firsts).astype(int)
        taps = int((offsets - firsts).max()) + 1
        firsts = np.minimum(firsts, length - taps)
        summed = np.zeros((taps, len(firsts)))
        np.add.at(summed, (offsets - firsts, np.arange(len(firsts))), weights)
        return cls(firsts, summed)

    @property
    def outputs(self) -> int:
        return len(self.firsts)

    def then(self, second: "Filter") -> "Filter":
        """The single filter that equals this one followed by `second`."""
        middle = second.firsts + np.arange(len(second.weights))[:, None]
        indices = self.firsts[middle] + np.arange(len(self.weights))[:, None, None]
        weights = self.weights[:, middle] * second.weights
        length, shape = self.firsts.max() + len(self.weights), (-1, second.outputs)
        return Filter.of(indices.reshape(shape), weights.reshape(shape), length)

    def cropped(self) -> tuple[slice, "Filter"]:
        """The range of inputs that is read, and this filter with indices relative to it."""
        first = int(self.firsts.min())
        inputs = slice(first, int(self.firsts.max()) + len(self.weights))
        return inputs, Filter(self.firsts - first, self.weights)

    def only(self, outputs: slice) -> "Filter":
        return Filter(self.firsts[outputs], self.weights[:, outputs])

    def padded(self, before: int, outputs: int) -> "Filter":
        """Pad to `outputs` with black, of which `before` outputs come first."""
        sides = (before, outputs - self.outputs - before)
        return Filter(np.pad(self.firsts, sides), np.pad(self.weights, ((0, 0), sides)))


def frame_filters(given: Size, fit: Fit, size: Size) -> list[tuple[Filter, Filter]]:
    """For each pass, the filter down the frame and the one across it."""
    if fit.interpolation:
        return _pillow_filters(given, fit, fit.interpolation, size)
    inner, corner = letterbox_place(given, size) if fit.resize == "letterbox" else (size, (0, 0))
    down, across = _bilinear_steps([given, *resize_steps(given, inner)])
    return [(down.padded(corner[0], size[0]), across.padded(corner[1], size[1]))]


def _pillow_filters(
    given: Size, fit: Fit, kind: Interpolation, size: Size
) -> list[tuple[Filter, Filter]]:
    """Pillow clips to 0 and 255 between its two axes, so they stay two passes."""
    halvings, (left, top, right, bottom) = crop_steps(given, fit, size)
    down, across = _bilinear_steps([given, *halvings])
    lines, last_down = _pillow(kind, down.outputs, top, bottom, size[0]).cropped()
    across = across.then(_pillow(kind, across.outputs, left, right, size[1]))
    return [(down.only(lines), across), (last_down, _unchanged(size[1]))]


def _bilinear_steps(sizes: list[Size]) -> tuple[Filter, Filter]:
    """The vertical and horizontal filters that resize through each of `sizes` in turn."""
    down, across = (
        reduce(Filter.then, map(_bilinear, lengths, lengths[1:]), _unchanged(lengths[0]))
        for lengths in zip(*sizes, strict=True)
    )
    return down, across


def _bilinear(length: int, outputs: int) -> Filter:
    place = (np.arange(outputs) + 0.5) * (length / outputs) - 0.5
    first = np.floor(place)
    indices = np.array([first, first + 1]).clip(0, length - 1)
    return Filter.of(indices, np.array([1 - (place - first), place - first]), length)


def _pillow(kind: Interpolation, length: int, start: float, end: float, outputs: int) -> Filter:
    """Pillow's filter, widened by the zoom to antialias. Pillow rounds the box to FP32."""
    zoom = float(np.float32(end) - np.float32(start)) / outputs
    centres, stretch = float(np.float32(start)) + (np.arange(outputs) + 0.5) * zoom, max(zoom, 1)
    if kind == "nearest":
        return Filter(centres.astype(int).clip(0, length - 1), np.ones((1, outputs)))
    first = np.floor(centres - 2 * stretch + 0.5).clip(0)
    indices = first + np.arange(2 * int(np.ceil(2 * stretch)) + 1)[:, None]
    x = np.abs(indices - centres + 0.5) / stretch
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    if kind == "bilinear":
        weights = np.maximum(1 - x, 0)
    weights *= (x < 2) & (indices < length)
    return Filter.of(indices, weights / weights.sum(0), length)


def _unchanged(length: int) -> Filter:
    return Filter(np.arange(length), np.ones((1, length)))
