"""A bundle's manifest.json: the model, how its frames are prepared, and the hashes of its files."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from tokenrt.preprocess import DEFAULT_RESIZE, USUAL_FITS, Fit
from tokenrt.types import Plugins, Precision, Resize, Size, Task
from tokenrt.utils.files import digest

FORMAT = 3  # the newest that opens. Format 3 adds `own_fit`; a bundle without one is written as 2


@dataclass(frozen=True)
class Weights:
    origin: Literal["demo", "pretrained", "user", "random"]
    name: str
    digest: str
    notice: str = ""  # a limit on their use

    def describe(self, classes: int) -> str:
        return {
            "demo": f"{classes}-class DEMO weights",
            "pretrained": f"the pretrained weights {self.name}",
            "user": f"your weights, {self.name}",
            "random": "RANDOM weights, for timing only",
        }[self.origin]


@dataclass(frozen=True)
class LayerSummary:
    name: str
    precision: Precision
    multiply_adds: int
    sensitivity: float | None = None  # logit noise when this layer alone is INT8


@dataclass(frozen=True)
class Manifest:
    format: int
    model: str
    task: Task
    precision: Precision
    size: Size
    batch: int
    labels: Annotated[list[str], msgspec.Meta(min_length=1)]
    mean: tuple[float, ...]  # RGB, of pixels in 0 to 1; applied inside the graph
    std: tuple[float, ...]
    weights: Weights
    plugins: Plugins
    layers: list[LayerSummary]
    calibration_images: list[str]  # hashes of all that INT8 was fitted to, which reports leave out
    notes: list[str]
    inputs: dict[str, str]  # a hash of all that went in
    files: dict[str, str]
    without_kernel: list[str] = field(default_factory=list)  # why it is not one launch plan
    resize: Resize | None = None  # None in format 1
    multi_label: bool = False  # each class has a probability of its own, by a sigmoid
    own_fit: Fit | None = None  # where it is not the usual one for `resize`
    tokenrt_version: str = ""  # of the release that made it; empty before 0.5.0
    id: str = ""  # a hash of all that decides its answers

    def __post_init__(self) -> None:
        """The id is always worked out, so that older bundles have one, and an edit changes it."""
        deciding = (self.files, self.labels, self.multi_label, msgspec.to_builtins(self.fit))
        object.__setattr__(self, "id", digest(deciding)[:12])

    @property
    def fit(self) -> Fit:
        return self.own_fit or USUAL_FITS[self.resize or DEFAULT_RESIZE[self.task]]

    @property
    def int8_share(self) -> float:
        int8 = sum(layer.multiply_adds for layer in self.layers if layer.precision == "int8")
        return int8 / max(1, sum(layer.multiply_adds for layer in self.layers))

    def describe(self) -> str:
        return f"{self.model} at {self.precision}, with {self.weights.describe(len(self.labels))}"


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest), indent=1)
