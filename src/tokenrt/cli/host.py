"""The host's commands, which a device install lacks, and bundles named by their options."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenrt.cli.options import BuildOptions
from tokenrt.errors import TokenrtError


def find_host() -> Any:
    if not all(map(find_spec, ("torch", "onnx_graphsurgeon"))):
        return None
    return import_module("tokenrt.pipeline.commands")


def require_host(wanted: str) -> Any:
    if not (host := find_host()):
        raise TokenrtError(
            f"{wanted} needs tokenrt's `host` extra. On a device, make the bundle on a host, "
            "copy it here and give its path."
        )
    return host


def resolve_bundles(
    paths: Sequence[Path] | None, options: BuildOptions, precisions: Sequence[Any] = (None,)
) -> list[Path]:
    """The given bundles; or else those that the options describe, built if they are missing."""
    if paths and options.given:
        raise TokenrtError(f"Give a bundle or {options.given[0].upper()}, not both.")
    if paths:
        return list(paths)
    if not options.given:
        raise TokenrtError("Give a bundle's path, or MODEL.")
    host = require_host(options.given[0].upper())
    return [
        host.existing_or_new_bundle(replace(options, precision=precision or options.precision))
        for precision in precisions
    ]
