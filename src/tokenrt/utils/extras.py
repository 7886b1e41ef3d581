"""Packages that only some installs have: a device has no PyTorch, and a host may have no CUDA."""

import importlib
from importlib.util import find_spec
from types import ModuleType

from tokenrt.errors import TokenrtError


def has_host() -> bool:
    return all(map(find_spec, ("torch", "onnx_graphsurgeon")))


def require_host(wanted: str) -> None:
    """Call it before importing the host's code, whose own import errors would not say why."""
    if not has_host():
        raise TokenrtError(
            f"{wanted} needs tokenrt's `host` extra. On a device, make the bundle on a host, "
            "copy it here and give its path."
        )


def require(module: str, fix: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise TokenrtError(f"Cannot import {module} ({error}). {fix}") from error
