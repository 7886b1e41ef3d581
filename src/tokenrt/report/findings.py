"""What a report holds. `Report` is `report.json`."""

from dataclasses import dataclass

import numpy as np

from tokenrt.bundle import LayerSummary


@dataclass(frozen=True)
class Row:
    """One bundle. Scores are in points, and None where the images have no labels."""

    bundle: str
    precision: str
    backend: str
    score: float | None  # top-1, or mIoU
    second_score: float | None  # top-5, or pixel accuracy
    class_iou: list[float | None]
    drop: float | None
    drop_interval: tuple[float, float] | None  # paired, 95%
    agreement: float
    megabytes: float
    milliseconds: float
    int8_share: float


@dataclass(frozen=True)
class Report:
    model: str
    weights: str
    data: str
    images: int
    metric: str
    second_metric: str
    labels: list[str]
    rows: list[Row]  # the first is the reference
    layers: list[LayerSummary]  # of the last row
    notes: list[str]


@dataclass(frozen=True)
class Change:
    """An image on which the last row differs much from the reference."""

    name: str
    truth: str
    pictures: list[np.ndarray]
    captions: list[str]
