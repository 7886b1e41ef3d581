"""The options that describe an engine, shared by every command that can build one."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from tokenrt.errors import VERBOSE, TokenrtError

Verbose = Annotated[bool, Option("--verbose", help="Show TensorRT's log.")]


def set_verbose(verbose: bool) -> None:
    if verbose:
        os.environ[VERBOSE] = "1"


@dataclass(frozen=True)
class BuildOptions:
    model: Annotated[str | None, Option(help="ceit_t, vt_r18, vt_fpn_r18, ...")] = None
    precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None,
        Option(case_sensitive=False, help="Default: int8 where there are ranges, else fp16."),
    ] = None
    weights: Annotated[str | None, Option(help="A checkpoint, or `random` for timing.")] = None
    onnx: Annotated[Path | None, Option(help="Your own export, in place of a model.")] = None
    calib: Annotated[Path | None, Option(help="A folder of images, or a video.")] = None
    size: Annotated[str | None, Option(help="384, or height x width: 384x512.")] = None
    batch: Annotated[int | None, Option(help="The largest batch. Default: 1.")] = None
    target: Annotated[str | None, Option(help="orin, thor, h100, ... Default: all.")] = None
    plugins: Annotated[
        Literal["auto", "on", "off"] | None,
        Option(help="Default: auto, the fastest that is right."),
    ] = None
    policy: Annotated[Path | None, Option(help="A precision.json to reuse.")] = None
    labels: Annotated[Path | None, Option(help="Class names, one on each line.")] = None
    task: Annotated[
        Literal["classification", "segmentation"] | None, Option(help="What an ONNX file does.")
    ] = None
    mean: Annotated[str | None, Option(help="An ONNX file's R,G,B mean, of pixels in 0 to 1.")] = (
        None
    )
    std: Annotated[str | None, Option(help="Its deviation. Default for both: ImageNet's.")] = None
    resize: Annotated[
        Literal["crop", "stretch", "letterbox"] | None,
        Option(help="How a classifier's frame becomes its input. Default: crop."),
    ] = None

    @property
    def files(self) -> list[Path]:
        given = (self.weights, self.onnx, self.calib, self.policy, self.labels)
        return [Path(each).expanduser() for each in given if each]

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Present a command's `options: BuildOptions` to Typer as one flag for each field."""
    fields = dataclasses.fields(BuildOptions)

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = BuildOptions(**{field.name: arguments.pop(field.name) for field in fields})
        set_verbose(arguments.pop("verbose"))
        command(options=options, **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    added = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.type
        )
        for field in fields
    ]
    added.append(
        inspect.Parameter(
            "verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Verbose
        )
    )
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return wrapper


Backend = Annotated[
    Literal["auto", "tensorrt", "rtx", "cuda", "cpu", "interpreter"],
    Option(help="auto takes the fastest that is right on the GPU, or else the CPU."),
]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,9})(?:[xX\u00d7](\d{1,9}))?", text.strip())):
        raise TokenrtError(f"SIZE is {text!r}; write 384, or height x width as 384x512.")
    return int(found[1]), int(found[2] or found[1])
