"""The options that describe a bundle. Each is declared once, here, with its type and its help.

The command line, `tokenrt.build` and the Makefile all take their options from `BuildOptions`.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, get_args

from tokenrt.errors import TokenrtError
from tokenrt.types import Plugins, Precision, Resize, Rgb, Size, Task
from tokenrt.utils.urls import refuse_address

Names = tuple[str, ...]


@dataclass(frozen=True)
class BuildOptions:
    """None is the default, which may depend on the model.

    Each may be given as its own type, or as the text that a user would type for it.
    """

    model: Annotated[str | None, "ceit_t, vt_r18, vt_fpn_r18, ..."] = None
    precision: Annotated[Precision | None, "Default: int8 with ranges, else fp16."] = None
    weights: Annotated[str | None, "A checkpoint, or `random` for timing."] = None
    onnx: Annotated[Path | None, "Your own export, in place of a model."] = None
    calib: Annotated[Path | None, "A folder of images, or a video."] = None
    size: Annotated[Size | None, "384, or height x width: 384x512."] = None
    batch: Annotated[int | None, "The largest batch. Default: 1."] = None
    target: Annotated[Names | None, "orin, h100, ... Default: all but rtx50, and this GPU."] = None
    plugins: Annotated[Plugins | None, "Default: auto, the fastest that is right."] = None
    policy: Annotated[Path | None, "A precision.json to reuse."] = None
    labels: Annotated[Path | None, "A file of class names, or `imagenet`."] = None
    task: Annotated[Task | None, "What an ONNX file does."] = None
    mean: Annotated[Rgb | None, "An ONNX file's R,G,B, of pixels in 0 to 1; or `imagenet`."] = None
    std: Annotated[Rgb | None, "Its deviation. Default for both: as exported."] = None
    resize: Annotated[Resize | None, "For a classifier. Default: as exported, or crop."] = None
    crop: Annotated[float | None, "The share of a side kept. Default: as exported, or 0.875."] = (
        None
    )
    onnx_output: Annotated[str | None, "Which output to use, if an ONNX file has several."] = None

    def __post_init__(self) -> None:
        if self.std is None and str(self.mean).lower() == "imagenet":
            object.__setattr__(self, "std", "imagenet")
        for name in self.given:
            object.__setattr__(self, name, parse_option(name, getattr(self, name)))

    @classmethod
    def from_keywords(cls, **given: Any) -> "BuildOptions":
        for name in given.keys() - OPTIONS.keys():
            raise TokenrtError(f"There is no option {name!r}. Choose from {', '.join(OPTIONS)}.")
        return cls(**given)

    @property
    def files(self) -> list[Path]:
        given = (self.weights, self.onnx, self.calib, self.policy, self.labels)
        return [Path(each) for each in given if each]

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


# Each option's type, without its `| None`, and its help.
OPTIONS: dict[str, tuple[Any, str]] = {
    field.name: (get_args(optional)[0], text)
    for field in fields(BuildOptions)
    for optional, text in [get_args(field.type)]
}


def parse_option(name: str, value: Any) -> Any:
    kind, title = OPTIONS[name][0], name.upper()
    if parse := TUPLE_PARSERS.get(kind):
        return parse(title, value)
    text, choices = _one_value(title, value), get_args(kind)
    try:
        return choices[choices.index(text.lower())] if choices else kind(text)
    except ValueError:
        takes = ", ".join(choices) or ("a whole number" if kind is int else "a number")
        raise TokenrtError(f"{title} is {value!r}; it takes {takes}.") from None


def as_path(name: str, value: str | Path | None) -> Path | None:
    return None if value is None else Path(_one_value(name.upper(), value))


def parse_resolution(text: str) -> tuple[int, int]:
    """(width, height), as cameras state it."""
    if not (found := re.fullmatch(r"(\d{1,9})[xX\u00d7](\d{1,9})", text.strip())):
        raise TokenrtError(f"RESOLUTION is {text!r}; write width x height, as 1280x720.")
    return int(found[1]), int(found[2])


def _one_value(title: str, value: object) -> str:
    if isinstance(value, tuple | list):
        raise TokenrtError(f"{title} takes one value or file, not a list.")
    refuse_address(str(value), title)
    return os.path.expanduser(str(value))  # noqa: PTH111 (it is not always a path)


def _items(title: str, value: Any, separator: str) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        return value
    return re.split(separator, _one_value(title, value).strip("[]() "))


def _parse_size(title: str, value: Any) -> Size:
    sides = _items(title, value, r"[xX\u00d7]")
    if len(sides) not in (1, 2) or not all(re.fullmatch(r"\d{1,9}", str(side)) for side in sides):
        raise TokenrtError(f"{title} is {value!r}; write 384, or height x width as 384x512.")
    return int(sides[0]), int(sides[-1])


def _parse_names(title: str, value: Any) -> Names:
    return tuple(str(name).strip().lower() for name in _items(title, value, ",") if name)


def _parse_rgb(title: str, value: Any) -> Rgb:
    if str(value).lower() == "imagenet":
        from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD

        return IMAGENET_MEAN if title == "MEAN" else IMAGENET_STD
    try:
        items = _items(title, value, r"[\s,]+")
        levels = [float(Fraction(each) if "/" in str(each) else each) for each in items]
    except (ValueError, TypeError, ZeroDivisionError):
        levels = []
    if len(levels) not in (1, 3) or not all(abs(level) <= 2 for level in levels):
        raise TokenrtError(
            f"{title} is {value!r}; write R,G,B for pixels in 0 to 1 (divide by 255)."
        )
    red, green, blue = levels if len(levels) == 3 else 3 * levels
    return red, green, blue


TUPLE_PARSERS: dict[Any, Callable[[str, Any], Any]] = {
    Size: _parse_size,
    Names: _parse_names,
    Rgb: _parse_rgb,
}
