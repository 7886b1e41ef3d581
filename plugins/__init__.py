"""Fused ops. Each folder here that names a KIND is one, and is found by being here.

Its `__init__` may also name the roles that its kernels hold in FP32 (KEEP_FP32), and those that
they scale to fit FP16 (RESCALED). It has `pattern.match`, `plan.plan`, and `reference` with its
example cases.
"""

import importlib
import pkgutil
from types import ModuleType


def kinds() -> dict[str, ModuleType]:
    folders = [each.name for each in pkgutil.iter_modules(__path__) if each.ispkg]
    packages = [importlib.import_module(f"{__name__}.{folder}") for folder in folders]
    return {package.KIND: package for package in packages if hasattr(package, "KIND")}


def fp32_roles(kind: str) -> frozenset[str]:
    """The roles that an op's kernels hold in FP32. Users' own ops may call them WIDE."""
    op = kinds()[kind]
    return frozenset(getattr(op, "KEEP_FP32", getattr(op, "WIDE", ())))


def part(kind: str, name: str) -> ModuleType:
    """One module of an op. They load apart: patterns need ONNX, and kernels Triton."""
    return importlib.import_module(f"{kinds()[kind].__name__}.{name}")
