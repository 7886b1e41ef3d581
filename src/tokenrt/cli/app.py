"""The commands, put together. Heavy imports wait until a command needs them."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tokenrt.cli import commands, host_commands
from tokenrt.errors import ONE_COMMAND
from tokenrt.utils.extras import has_host, require_host
from tokenrt.utils.urls import is_rtsp, refuse_address
from tokenrt.version import __version__


def run_app() -> None:
    _refuse_addresses(sys.argv[1:])
    asked = "".join(sys.argv[1:2])
    if asked.replace("-", "_") in (command.__name__ for command in host_commands.COMMANDS):
        require_host(f"`{asked}`")
    on_host = host_commands.COMMANDS if has_host() else ()
    app = typer.Typer(
        help="CeiT and Visual Transformers, from a checkpoint to TensorRT.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback()(_before_any_command)
    os.environ[ONE_COMMAND] = str(os.getpid())
    for command in (*on_host, *commands.COMMANDS):
        app.command()(command)
    app()


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tokenrt {__version__}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _refuse_addresses(arguments: Sequence[str]) -> None:
    """Refuse misplaced URLs before parsing, since a parser's error would show the password."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        option, value = (before, argument)
        if argument.startswith("--"):
            option, _, value = argument.partition("=")
        is_for_video = option == "--source" or (option == "--out" and is_rtsp(value))
        if not (is_for_video and arguments[0] == "video"):
            named = option.startswith("--") and option[2:].replace("-", "").isalpha()
            refuse_address(value, option[2:].upper() if named else "An argument")
