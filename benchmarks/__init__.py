"""The sections of `make bench` that need the host."""

import importlib
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec

from tokenrt.utils.tables import NOT_MEASURED, Table

NEEDS = {"video": ("av",), "tools": ("av", "modelopt")}


def _run(module: str, *arguments: str) -> Iterable[Table]:
    if missing := [each for each in NEEDS.get(module, ()) if not find_spec(each)]:
        return [Table(module, f"{NOT_MEASURED.capitalize()}: it needs {missing[0]}.", [])]
    return importlib.import_module(f"{__name__}.{module}").tables(*arguments)


SECTIONS = {
    "gpu": partial(_run, "gpu", "ceit"),
    "gpu-vt": partial(_run, "gpu", "vt"),
    **{name: partial(_run, name) for name in ("engines", "counts", "cpu", "frames", "video")},
    "tools": partial(_run, "tools"),
}
