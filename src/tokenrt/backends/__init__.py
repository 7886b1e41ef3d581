"""What runs a bundle: TensorRT, our own kernels or ONNX Runtime, behind one interface."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Protocol

import numpy as np

from tokenrt.bundle import Bundle
from tokenrt.errors import TokenrtError
from tokenrt.gpu import gpu_present, require

CONFIDENCE = "confidence"  # a whole plan gives it beside its mask, if asked
BACKENDS = ("auto", "tensorrt", "rtx", "cuda", "cpu", "interpreter")


class Backend(Protocol):
    name: str
    outputs: Sequence[str]  # all that it can give

    def run(
        self, images: np.ndarray, outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """(batch, height, width, 3) uint8 in; arrays that the caller owns out."""

    def close(self) -> None:
        """Free what it holds."""


def uses_cpu(backend: str) -> bool:
    if backend not in BACKENDS:
        raise TokenrtError(f"There is no BACKEND {backend!r}. Choose from {', '.join(BACKENDS)}.")
    return backend == "cpu" or (backend == "auto" and not gpu_present())


def open_backend(bundle: Bundle, backend: str = "auto", exact_fp16: bool = False) -> Backend:
    if uses_cpu(backend):
        from tokenrt.backends.cpu import CpuBackend

        return CpuBackend.from_bundle(bundle, exact_fp16)
    if backend == "interpreter":
        fix = "BACKEND=interpreter needs tokenrt's `host` extra."
        if not (find_spec("torch") and find_spec("triton")):
            raise TokenrtError(fix)
        return require("tokenrt.plugins.interpreter", fix).InterpreterBackend(bundle)
    from tokenrt.race.choice import open_on_gpu

    return open_on_gpu(bundle, backend)
