"""What a report holds. `Report` is `report.json`."""

from dataclasses import dataclass
from typing import Literal

from tokenrt.bundle.manifest import LayerSummary
from tokenrt.version import __version__

Verdict = Literal["pass", "too few images", "fail", "wrong reference"]  # from best to worst


@dataclass(frozen=True)
class Row:
    """One bundle. Scores are in points, and None where the images have no labels."""

    name: str  # the precision, with part of the path if another row has the same
    bundle: str
    precision: str
    backend: str
    verdict: Verdict | None  # None for the reference
    score: float | None  # top-1, or mIoU
    second_score: float | None  # top-5, or pixel accuracy
    class_iou: list[float | None]
    drop: float | None
    drop_interval: tuple[float, float] | None  # paired, 95%
    agreement: float
    megabytes: float
    milliseconds: float
    int8_share: float
    bundle_id: str


@dataclass(frozen=True)
class ClassRow:
    """Recall or IoU, against the labels or else against the reference's answers."""

    label: str
    images: int  # how many images contain this class
    scores: list[float]  # one for each row
    drop: float  # of the row that the verdict is about


@dataclass(frozen=True)
class Report:
    summary: str
    verdict: Verdict | None  # None if there is only one bundle
    max_drop: float
    judged: str  # the name of the row that the verdict is about
    model: str
    weights: str
    data: str
    images: int
    metric: str
    second_metric: str
    labels: list[str]
    rows: list[Row]  # the first is the reference
    classes: list[ClassRow]  # those in the data, worst first
    layers: list[LayerSummary]  # of the last row
    notes: list[str]
    tokenrt_version: str = __version__
