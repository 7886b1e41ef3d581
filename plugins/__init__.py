"""The ops that have kernels, and the one registry of them.

A folder here that names a KIND is a fused op. It has `pattern.match`, `plan.plan`, and `reference`
with its example cases. Its `__init__` may also name the roles that its kernels hold in FP32
(KEEP_FP32), and those that they scale to fit FP16 (RESCALED).

A file in `standard/` that names a KIND is a standard op.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from types import ModuleType


@dataclass(frozen=True)
class Op:
    module: ModuleType
    is_fused: bool

    def part(self, name: str) -> ModuleType:
        """A fused op's parts load apart, since patterns need ONNX and references need PyTorch."""
        if not self.is_fused:
            return self.module
        return importlib.import_module(f"{self.module.__name__}.{name}")

    def roles(self, name: str) -> frozenset[str]:
        """Its KEEP_FP32 or RESCALED."""
        return frozenset(getattr(self.module, name, ()))


@cache
def ops(is_fused: bool) -> dict[str, Op]:
    """By kind. Finding the standard ones imports Triton."""
    package = importlib.import_module(__name__ if is_fused else f"{__name__}.standard")
    names = [each.name for each in pkgutil.iter_modules(package.__path__) if each.ispkg == is_fused]
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    return {module.KIND: Op(module, is_fused) for module in modules if hasattr(module, "KIND")}


def op_of(kind: str) -> Op:
    return ops(is_fused=True).get(kind) or ops(is_fused=False)[kind]
