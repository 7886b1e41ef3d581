"""The images whose answers changed most, with their captions and legends."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenrt.data.classes import VOID
from tokenrt.data.metrics import answer_of
from tokenrt.paint import Colour, Paint
from tokenrt.preprocess import resize_mask
from tokenrt.report.scoring import ScoredImage

MOST_PHOTOS, MOST_MASKS = 12, 6
DIFFERENT: Colour = (255, 0, 0)


@dataclass(frozen=True)
class Figure:
    image: np.ndarray
    caption: list[str]


@dataclass(frozen=True)
class Change:
    name: str
    flip: str  # empty if every bundle gives the reference's class
    pictures: list[Figure]
    legend: dict[str, Colour] = field(default_factory=dict)


class Gallery:
    def __init__(self, names: Sequence[str]) -> None:
        self.flips = 0
        self._names, self._added = names, 0
        self._kept: list[tuple[tuple[float, ...], int, ScoredImage]] = []

    def add(self, seen: ScoredImage) -> None:
        is_mask, self._added = seen.results[0].is_mask, self._added + 1
        rank = (1 - min(seen.agreement),) if is_mask else _rank(seen)
        self.flips += not is_mask and min(seen.agreement) < 1
        if any(rank) and len(seen.results) > 1:
            heapq.heappush(self._kept, (rank, -self._added, seen))
        if len(self._kept) > (MOST_MASKS if is_mask else MOST_PHOTOS):
            heapq.heappop(self._kept)

    def changes(self) -> list[Change]:
        return [
            (_masks if seen.results[0].is_mask else _photo)(seen, self._names)
            for *_, seen in sorted(self._kept, reverse=True)
        ]


def _rank(seen: ScoredImage) -> tuple[float, ...]:
    """A sort key: whether the class flipped, whether it was right, and the probability change."""
    first, *others = (each.probabilities for each in seen.results)
    moved = max((np.nan_to_num(np.abs(first - each).sum(), nan=2) for each in others), default=0)
    flipped = min(seen.agreement) < 1
    return flipped, flipped and bool(seen.results[0].index == seen.truth), float(moved)


def _photo(seen: ScoredImage, names: Sequence[str]) -> Change:
    first, flip = seen.results[0], ""
    caption = [] if seen.truth is None else [f"Labelled: {first.labels[int(seen.truth)]}"]
    for name, result in zip(names, seen.results, strict=True):
        is_finite = np.isfinite(result.logits).all()
        answer = "{} ({:.0%})".format(*result.top(1)[0]) if is_finite else "no answer (not finite)"
        caption.append(f"{name}: {answer}")
    if at := int(np.argmin(seen.agreement)):
        answers = (answer_of(first), answer_of(seen.results[at]))
        was, now = ("right" if answer == seen.truth else "wrong" for answer in answers)
        flip = f"Flipped in {names[at]}" + ("" if seen.truth is None else f": {was} to {now}")
    return Change(seen.name, flip, [Figure(seen.thumbnail, caption)])


def _masks(seen: ScoredImage, names: Sequence[str]) -> Change:
    at, photo, labels = int(np.argmin(seen.agreement)), seen.thumbnail, seen.results[0].labels
    masks = {} if seen.truth is None else {"Labelled": resize_mask(seen.truth, photo.shape[:2])}
    masks |= {names[each]: seen.results[each].mask for each in (0, at)}
    paint, differs = Paint.of(labels), masks[names[0]] != masks[names[at]]
    pictures = [Figure(paint.tinted(photo, mask), [name]) for name, mask in masks.items()]
    marked = np.where(differs[..., None], np.array(DIFFERENT[::-1], np.uint8), photo // 2)
    share = f"{1 - seen.agreement[at]:.1%} of pixels"
    pictures.append(Figure(marked, [f"Red: where {names[at]} differs from {names[0]}, {share}"]))
    present = np.unique(list(masks.values()))
    legend = {
        labels[each]: tuple(paint.colours[each, ::-1].tolist())
        for each in present
        if each != VOID and paint.shown[each]
    }
    return Change(seen.name, "", pictures, legend)
