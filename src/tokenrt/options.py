"""The options that describe a bundle, as the command line and `tokenrt.build` both give them."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from tokenrt.addresses import refuse_address
from tokenrt.errors import TokenrtError


@dataclass(frozen=True)
class BuildOptions:
    """None is the default, which may depend on the model."""

    model: str | None = None
    precision: Literal["fp32", "fp16", "int8"] | None = None
    weights: str | None = None
    onnx: Path | None = None
    calib: Path | None = None
    size: str | None = None
    batch: int | None = None
    target: str | None = None
    plugins: Literal["auto", "on", "off"] | None = None
    policy: Path | None = None
    labels: Path | None = None
    task: Literal["classification", "segmentation"] | None = None
    mean: str | None = None
    std: str | None = None
    resize: Literal["crop", "stretch", "letterbox"] | None = None
    crop: float | None = None
    onnx_output: str | None = None

    @classmethod
    def from_keywords(cls, **given: object) -> "BuildOptions":
        """Numbers, tuples and paths, read as the text that a user would have typed for them."""
        import msgspec

        types, options = {field.name: field.type for field in fields(cls)}, {}
        for name, value in given.items():
            if name not in types:
                raise TokenrtError(f"There is no option {name!r}. Choose from {', '.join(types)}.")
            text = None if value is None else _as_text(name, value)
            text = text.lower() if text and name == "precision" else text
            try:
                options[name] = msgspec.convert(
                    text, types[name], strict=False, dec_hook=lambda _, text: text and Path(text)
                )
            except msgspec.ValidationError as error:
                kind = get_args(types[name])[0]
                number = "a whole number" if kind is int else "a number"
                choices = ", ".join(get_args(kind)) or number
                raise TokenrtError(f"{name.upper()} is {value!r}; it takes {choices}.") from error
        return cls(**options)

    @property
    def files(self) -> list[Path]:
        given = (self.weights, self.onnx, self.calib, self.policy, self.labels)
        return [Path(each).expanduser() for each in given if each]

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,9})(?:[xX\u00d7](\d{1,9}))?", text.strip())):
        raise TokenrtError(f"SIZE is {text!r}; write 384, or height x width as 384x512.")
    return int(found[1]), int(found[2] or found[1])


def as_path(name: str, value: str | Path | None) -> Path | None:
    return None if value is None else Path(_as_text(name, value))


def _as_text(name: str, value: object) -> str:
    if isinstance(value, tuple | list):
        if name not in ("size", "target", "mean", "std"):
            raise TokenrtError(f"{name.upper()} takes one value or file, not a list.")
        value = ("x" if name == "size" else ",").join(map(str, value))
    refuse_address(str(value), name.upper())
    return os.path.expanduser(str(value))  # noqa: PTH111 (it is not always a path)
