"""The flags that several commands share."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Option

from tokenrt.errors import VERBOSE
from tokenrt.options import BuildOptions

HELP = {
    "model": "ceit_t, vt_r18, vt_fpn_r18, ...",
    "precision": "Default: int8 where there are ranges, else fp16.",
    "weights": "A checkpoint, or `random` for timing.",
    "onnx": "Your own export, in place of a model.",
    "calib": "A folder of images, or a video.",
    "size": "384, or height x width: 384x512.",
    "batch": "The largest batch. Default: 1.",
    "target": "orin, thor, h100, ... Default: all but rtx50, and this machine's.",
    "plugins": "Default: auto, the fastest that is right.",
    "policy": "A precision.json to reuse.",
    "labels": "A file of class names, or `imagenet`.",
    "task": "What an ONNX file does.",
    "mean": "An ONNX file's R,G,B mean, of pixels in 0 to 1, or `imagenet`.",
    "std": "Its deviation. Default for both: what its exporter wrote.",
    "resize": "How a classifier's frame becomes its input. Default: as exported, or crop.",
    "crop": "The share of each side that is kept. Default: as exported, or 0.875.",
    "onnx_output": "The output to use, of an ONNX file that has several.",
}

Verbose = Annotated[bool, Option("--verbose", help="Show TensorRT's log.")]
Backend = Annotated[
    Literal["auto", "tensorrt", "rtx", "cuda", "cpu", "interpreter"],
    Option(help="auto takes the fastest that is right on the GPU, or else the CPU."),
]


def set_verbose(verbose: bool) -> None:
    if verbose:
        os.environ[VERBOSE] = "1"


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Present a command's `options: BuildOptions` to Typer as one flag for each field."""
    types = {field.name: field.type for field in dataclasses.fields(BuildOptions)}

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = BuildOptions(**{name: arguments.pop(name) for name in types})
        set_verbose(arguments.pop("verbose"))
        command(options=options, **arguments)

    parameters = list(inspect.signature(command).parameters.values())[1:]
    flag = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    for name, kind in types.items():
        option = Option(help=HELP[name], case_sensitive=name != "precision")
        parameters.append(flag(name, default=None, annotation=Annotated[kind, option]))
    parameters.append(flag("verbose", default=False, annotation=Verbose))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
