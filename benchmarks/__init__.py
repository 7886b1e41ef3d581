"""The sections of `make bench` that need the host."""

import importlib
from collections.abc import Iterable
from functools import partial

from tokenrt.tables import Table


def _run(module: str) -> Iterable[Table]:
    return importlib.import_module(f"{__name__}.{module}").tables()


SECTIONS = {
    name: partial(_run, name) for name in ("engines", "gpu", "counts", "cpu", "video", "tools")
}
