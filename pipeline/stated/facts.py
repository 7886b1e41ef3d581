"""The facts that exporters write down, whichever exporter it is."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenrt.data.class_files import listed_in
from tokenrt.errors import TokenrtError
from tokenrt.preprocess import Fit
from tokenrt.types import Resize, Size
from tokenrt.utils.files import read_text


@dataclass(frozen=True)
class Normalisation:
    """The network takes `(pixels - mean) / std`, of pixels in 0 to 1. Both are in RGB order."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    origin: str  # where the values came from, for messages
    is_bgr: bool = False  # the order of the network's channels

    @classmethod
    def of(cls, mean: Any, std: Any, origin: object) -> "Normalisation":
        """From one number or three for each."""
        mean, std = (np.broadcast_to(np.array(each, float), 3) for each in (mean, std))
        if not (np.isfinite([mean, std]).all() and std.min() > 0):
            raise ValueError(f"a mean of {mean} and a deviation of {std}")
        return cls(tuple(mean.round(9).tolist()), tuple(std.round(9).tolist()), str(origin))


@dataclass(frozen=True)
class Resizing:
    fit: Fit | None  # None if it is one that we cannot reproduce
    origin: str
    description: str = ""  # describes the resize when `fit` is None

    @classmethod
    def of(cls, resize: Resize, crop: float, interpolation: Any, origin: object) -> "Resizing":
        if interpolation in ("bicubic", "bilinear", "nearest") and 0.5 <= crop <= 1:
            return cls(Fit(resize, crop, interpolation), str(origin))
        return cls(None, str(origin), f"a {interpolation} resize, of which {crop:.0%} is kept")


@dataclass(frozen=True)
class ClassNames:
    labels: list[str]
    origin: str

    @classmethod
    def of(cls, listed: Any, origin: Path) -> "ClassNames | None":
        """From a list, or a map from numbers. None for transformers' placeholders, or for none."""
        by_number = {each.number: each.name for each in listed_in(listed or [], origin)}
        if all(re.fullmatch(r"LABEL_\d+", name) for name in by_number.values()):
            return None
        count = min(max(number or 0 for number in by_number) + 1, 2 * len(by_number))
        return cls([by_number.get(at, f"class {at}") for at in range(count)], str(origin))


@dataclass(frozen=True)
class Stated:
    """What the exporter stated. A field is None if nothing states it."""

    normalisation: Normalisation | None = None
    resizing: Resizing | None = None
    size: Size | None = None  # for a file that takes any input size
    names: ClassNames | None = None
    is_multi_label: bool | None = None
    is_bgr: bool | None = None  # applies even if the user gives MEAN and STD

    def or_else(self, other: "Stated") -> "Stated":
        unknown = [each.name for each in fields(self) if getattr(self, each.name) is None]
        return replace(self, **{name: getattr(other, name) for name in unknown})


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A key whose value is null counts as absent."""
    if not path.is_file():
        return {}
    with understanding(path):
        content = json.loads(read_text(path), object_hook=_without_nulls)
    return content if isinstance(content, dict) else {}


def as_size(sides: Sequence[Any]) -> Size:
    height, width = sides
    return int(height), int(width)


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Turn an error from parsing a malformed configuration into one that names the file."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise TokenrtError(f"Cannot read what {path} says of the model: {error!r}.") from error


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if value is not None}
