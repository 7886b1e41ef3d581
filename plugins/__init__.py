"""Fused ops. Each folder here is one, and is found by being here.

A folder's `__init__` names its KIND and the roles that its kernels hold in FP32 (WIDE). It has
`pattern.match`, `kernels`, `plan.plan`, and `reference` with its example cases.
"""

import importlib
import pkgutil
from types import ModuleType


def kinds() -> dict[str, ModuleType]:
    folders = [each.name for each in pkgutil.iter_modules(__path__) if each.ispkg]
    packages = [importlib.import_module(f"{__name__}.{folder}") for folder in folders]
    return {package.KIND: package for package in packages}


def part(kind: str, name: str) -> ModuleType:
    """One module of an op. They load apart: patterns need ONNX, and kernels Triton."""
    return importlib.import_module(f"{kinds()[kind].__name__}.{name}")
