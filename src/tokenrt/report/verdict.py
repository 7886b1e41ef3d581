"""Whether a drop is within its budget, and whether there were enough images to tell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from tokenrt.data.metrics import FEWEST_IMAGES
from tokenrt.report.findings import Verdict

DEFAULT_MAX_DROP = 1.0
SLACK = 1e-9


@dataclass(frozen=True)
class Judgement:
    name: str
    measure: str  # top-1, mIoU or agreement
    images: int
    drop: float
    low: float
    high: float
    max_drop: float | None
    unit: str = "image"  # or `second`, for a video: its frames are too alike to count each
    has_wrong_reference: bool = False

    @property
    def budget(self) -> float:
        return DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop

    @property
    def is_over(self) -> bool:
        return not self.drop <= self.budget + SLACK

    @property
    def is_sure(self) -> bool:
        return self.low > self.budget if self.is_over else self.high <= self.budget + SLACK

    @property
    def verdict(self) -> Verdict:
        if self.has_wrong_reference:
            return "wrong reference"
        if self.is_over and (self.is_sure or self.images >= FEWEST_IMAGES):
            return "fail"
        return "pass" if self.is_sure else "too few images"

    @property
    def sentence(self) -> str:
        return f"{self.verdict.capitalize()}: {self.finding}"

    @property
    def finding(self) -> str:
        change = f"{'gains' if round(self.drop, 2) < 0 else 'loses'} {abs(self.drop):.2f} points"
        side = "over" if self.is_over else "within"
        which = "default " if self.max_drop is None else ""
        images = f"1 {self.unit} is" if self.images == 1 else f"{self.images:,} {self.unit}s are"
        if self.is_sure:
            evidence = f"and {images} enough to tell"
        elif self.is_over:
            evidence = f"though {images} too few to be sure"
        else:
            evidence = f"but {images} too few to rule out a loss of {self.high:.2f}"
        return (
            f"{self.name} {change} of {self.measure}, {side} the {which}budget of "
            f"{self.budget:g}, {evidence}."
        )


def headline(
    judgements: Sequence[Judgement], reference: str, fault: str | None
) -> tuple[Verdict | None, str, str]:
    """The worst verdict, the name of the bundle that loses most, and the sentence about it."""
    wrong = f"{reference} is itself wrong: {fault}."
    if not judgements:
        alone = "No verdict: a drop is measured between two bundles, such as fp32 and int8."
        return None, reference, f"{alone} And {wrong}" if fault else alone
    # Of equal drops, the name decides: int8 comes after fp16.
    loser = max(judgements, key=lambda each: (each.drop, each.high, each.name))
    if fault:
        return "wrong reference", loser.name, f"Wrong reference: no drop can be judged, as {wrong}"
    worst = max(judgements, key=lambda x: (get_args(Verdict).index(x.verdict), x.high, x.name))
    if worst.verdict == loser.verdict:
        return loser.verdict, loser.name, loser.sentence
    both = f"{worst.verdict.capitalize()}: {loser.finding} But {worst.finding}"
    return worst.verdict, loser.name, both
