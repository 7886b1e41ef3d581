"""A calibration: what was measured, and what was chosen. It is a bundle's `precision.json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from tokenrt.errors import TokenrtError
from tokenrt.types import Precision
from tokenrt.utils.files import digest, read_text

FORMAT = 1
# Files from before 0.5 have no `edited` field, and mark an edit with this exact verdict.
EDITED_BEFORE_0_5 = "The choices were edited; `make report` measures them."

Method = Literal["max", "percentile", "mse"]
Smoothing = Literal["none", "0.5", "0.8"]  # SmoothQuant's alpha
METHODS: tuple[Method, ...] = get_args(Method)
SMOOTHINGS: tuple[Smoothing, ...] = get_args(Smoothing)


class LayerChoice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    precision: Precision
    method: Method = "max"
    smoothing: Smoothing = "none"


@dataclass(frozen=True)
class Variant:
    """A layer's input under one smoothing, `(x - centre) * gain`."""

    amax: dict[Method, float]
    error: dict[Method, float]  # the layer's own output noise, as a share of its signal
    gain: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Ranges:
    mean: list[float]  # for each channel
    centre: list[float]  # empty where padding forbids a shift
    variants: dict[Smoothing, Variant]


LayerChoices = dict[str, LayerChoice]


class Calibration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int = FORMAT
    weights: str = ""  # the hash of the weights that the ranges were measured on
    inputs: str = ""  # the hash of the calibration images and options
    custom: bool = False  # searched for or edited, so a copy is kept before it is replaced
    edited: bool = False  # edited by hand, so the choices are kept if the same images are measured
    policy: str = ""  # the hash of the choices that POLICY gave it
    verdict: str = ""
    choices: LayerChoices = {}
    sensitivity: dict[str, float] = {}
    keep_fp32: list[str] = msgspec.field(default=[], name="wide")  # nodes that overflow FP16
    images: list[str] = []
    searched: list[str] = []  # the fingerprints of the images that a MAX_DROP search used
    ranges: dict[str, Ranges] = {}

    def choosing(self, choices: LayerChoices) -> "Calibration":
        return replace(self, choices=choices)

    def without_measurements(self) -> "Calibration":
        return Calibration(choices=self.choices, keep_fp32=self.keep_fp32, searched=self.searched)

    @property
    def choices_digest(self) -> str:
        return digest(msgspec.json.encode(self.choices, order="sorted"))

    def encode(self) -> bytes:
        """A line for each layer, so that the choices are easy to edit."""
        sections = []
        for name, value in msgspec.to_builtins(self).items():
            if name in ("edited", "policy", "searched") and not value:
                continue
            text = msgspec.json.encode(value)
            if isinstance(value, dict) and value:
                lines = (msgspec.json.encode({key: each})[1:-1] for key, each in value.items())
                text = b"{\n  " + b",\n  ".join(lines) + b"\n}"
            sections.append(b'"%s": %s' % (name.encode(), text))
        return b"{\n" + b",\n".join(sections) + b"\n}\n"


def read_calibration(path: Path) -> Calibration:
    try:
        return to_calibration(msgspec.json.decode(read_text(path)), path)
    except msgspec.MsgspecError as error:
        raise TokenrtError(f"Cannot read {path}: {error}.") from error


def to_calibration(content: Any, path: Path) -> Calibration:
    try:
        stored = msgspec.convert(content, dict[str, Any]).copy()
        if stored.get("format") != FORMAT:
            raise TokenrtError(f"{path} is not a precision file of this tokenrt. Is it newer?")
        by_other_name = msgspec.convert(stored.pop("keep_fp32", []), list[str])
        calibration = msgspec.convert(stored, Calibration)
    except msgspec.MsgspecError as error:
        raise TokenrtError(f"Cannot read the ranges in {path}: {error}.") from error
    return replace(
        calibration,
        keep_fp32=list(dict.fromkeys([*calibration.keep_fp32, *by_other_name])),
        edited=calibration.edited or calibration.verdict == EDITED_BEFORE_0_5,
    )
