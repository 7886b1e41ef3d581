"""The flags that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from tokenrt.errors import VERBOSE
from tokenrt.options import OPTIONS, TUPLE_PARSERS, BuildOptions
from tokenrt.types import BackendName

Verbose = Annotated[bool, Option("--verbose", help="Show TensorRT's log.")]
BackendOption = Annotated[
    BackendName,
    Option(help="auto takes the fastest that is right on the GPU, or else the CPU."),
]


def set_verbose(verbose: bool) -> None:
    if verbose:
        os.environ[VERBOSE] = "1"


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Present a command's `options: BuildOptions` to Typer as one flag for each field."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = BuildOptions(**{name: arguments.pop(name) for name in OPTIONS})
        set_verbose(arguments.pop("verbose"))
        command(options=options, **arguments)

    parameters = list(inspect.signature(command).parameters.values())[1:]
    flag = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    for name, (kind, text) in OPTIONS.items():
        typed = str if kind in TUPLE_PARSERS else kind  # `BuildOptions` parses the text
        option = Option(help=text, case_sensitive=False)
        parameters.append(flag(name, default=None, annotation=Annotated[typed | None, option]))
    parameters.append(flag("verbose", default=False, annotation=Verbose))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
