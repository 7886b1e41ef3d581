"""The way to the host's code, whose packages a device install lacks."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tokenrt.errors import TokenrtError


def has_host() -> bool:
    return all(map(find_spec, ("torch", "onnx_graphsurgeon")))


def require_host(wanted: str, module: str) -> Any:
    """A module of `tokenrt.pipeline`."""
    if not has_host():
        raise TokenrtError(
            f"{wanted} needs tokenrt's `host` extra. On a device, make the bundle on a host, "
            "copy it here and give its path."
        )
    return import_module(f"tokenrt.pipeline.{module}")
