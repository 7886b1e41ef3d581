"""The bundles that a command was given: by their paths, or by their options."""

from collections.abc import Sequence
from pathlib import Path

from tokenrt.errors import TokenrtError
from tokenrt.host import require_host
from tokenrt.options import BuildOptions


def resolve_bundles(paths: Sequence[Path] | None, options: BuildOptions) -> list[Path]:
    """The given bundles; or else the one that the options describe, built if it is missing."""
    if paths and options.given:
        raise TokenrtError(f"Give a bundle or {options.given[0].upper()}, not both.")
    if paths:
        return list(paths)
    if not options.given:
        raise TokenrtError("Give a bundle's path, or MODEL.")
    host = require_host(options.given[0].upper(), "commands")
    return [host.existing_or_new_bundle(options)]
