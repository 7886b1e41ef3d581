"""A calibration: what was measured, and what was chosen. It is a bundle's `precision.json`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from tokenrt.bundle import Precision
from tokenrt.data.labels import read_text
from tokenrt.errors import TokenrtError
from tokenrt.files import digest

FORMAT = 1
STORED_NAMES = {"keep_fp32": "wide"}  # a field, and its key in the file
# Files of earlier releases have no `edited`, and say so by this verdict. It is stored data.
EDITED_BEFORE_0_5 = "The choices were edited; `make report` measures them."

Method = Literal["max", "percentile", "mse"]
Smoothing = Literal["none", "0.5", "0.8"]  # SmoothQuant's alpha
METHODS: tuple[Method, ...] = get_args(Method)
SMOOTHINGS: tuple[Smoothing, ...] = get_args(Smoothing)


@dataclass(frozen=True)
class Choice:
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


Choices = dict[str, Choice]


@dataclass(frozen=True)
class Calibration:
    format: int = FORMAT
    weights: str = ""  # the hash of those that it was measured on
    inputs: str = ""  # the hash of its images and options
    custom: bool = False  # searched for or edited, and so never dropped without a copy
    edited: bool = False  # by hand, so the choices outlive measuring the same images again
    policy: str = ""  # the hash of the choices that POLICY gave it
    verdict: str = ""
    choices: Choices = field(default_factory=dict)
    sensitivity: dict[str, float] = field(default_factory=dict)
    keep_fp32: list[str] = field(default_factory=list)  # nodes that overflow FP16
    images: list[str] = field(default_factory=list)
    searched: list[str] = field(default_factory=list)  # the images that a search chose on
    ranges: dict[str, Ranges] = field(default_factory=dict)

    def choosing(self, choices: Choices) -> "Calibration":
        return replace(self, choices=choices)

    def without_measurements(self) -> "Calibration":
        return Calibration(choices=self.choices, keep_fp32=self.keep_fp32, searched=self.searched)

    @property
    def choices_digest(self) -> str:
        return digest(msgspec.json.encode(self.choices, order="sorted"))

    def encode(self) -> bytes:
        """A line for each layer, so that the choices are easy to edit."""
        sections = []
        for name, value in vars(self).items():
            if name in ("edited", "policy", "searched") and not value:
                continue
            text = msgspec.json.encode(value)
            if isinstance(value, dict) and value:
                lines = (msgspec.json.encode({key: each})[1:-1] for key, each in value.items())
                text = b"{\n  " + b",\n  ".join(lines) + b"\n}"
            sections.append(b'"%s": %s' % (STORED_NAMES.get(name, name).encode(), text))
        return b"{\n" + b",\n".join(sections) + b"\n}\n"


def read_calibration(path: Path) -> Calibration:
    try:
        return to_calibration(msgspec.json.decode(read_text(path)), path)
    except msgspec.MsgspecError as error:
        raise TokenrtError(f"Cannot read {path}: {error}.") from error


def to_calibration(content: Any, path: Path) -> Calibration:
    try:
        if msgspec.convert(content, dict[str, Any]).get("format") != FORMAT:
            raise TokenrtError(f"{path} is not a precision file of this tokenrt. Is it newer?")
        calibration = msgspec.convert(content, Calibration)
        keep_fp32 = [*msgspec.convert(content.get("wide", []), list[str]), *calibration.keep_fp32]
    except msgspec.MsgspecError as error:
        raise TokenrtError(f"Cannot read the ranges in {path}: {error}.") from error
    if unknown := set(content) - {*vars(calibration), *STORED_NAMES.values()}:
        raise TokenrtError(f"{path} has the unknown key {unknown.pop()!r}.")
    for name, choice in content.get("choices", {}).items():
        if unknown := set(choice) - {"precision", "method", "smoothing"}:
            raise TokenrtError(f"{path} gives {name} the unknown setting {unknown.pop()!r}.")
    edited = calibration.edited or calibration.verdict == EDITED_BEFORE_0_5
    return replace(calibration, keep_fp32=list(dict.fromkeys(keep_fp32)), edited=edited)
