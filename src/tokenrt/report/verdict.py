"""Whether a drop is within its budget, and whether there were enough images to tell."""

from dataclasses import dataclass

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
        if self.is_over and (self.is_sure or self.images >= FEWEST_IMAGES):
            return "fail"
        return "pass" if self.is_sure else "too few images"

    @property
    def sentence(self) -> str:
        change = f"{'gains' if round(self.drop, 2) < 0 else 'loses'} {abs(self.drop):.2f} points"
        side, which = "over" if self.is_over else "within", "default " * (self.max_drop is None)
        images = "1 image is" if self.images == 1 else f"{self.images:,} images are"
        if self.is_sure:
            evidence = f"and {images} enough to tell"
        elif self.is_over:
            evidence = f"though {images} too few to be sure"
        else:
            evidence = f"but {images} too few to rule out a loss of {self.high:.2f}"
        return (
            f"{self.verdict.capitalize()}: {self.name} {change} of {self.measure}, {side} the "
            f"{which}budget of {self.budget:g}, {evidence}."
        )
