"""Importing TensorRT or TensorRT-RTX, and turning their False and None into errors."""

import os
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, TypeVar

from tokenrt.cuda.gpu import find_gpu, gpu_present
from tokenrt.errors import VERBOSE, TokenrtError
from tokenrt.utils.extras import require

Value = TypeVar("Value")

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
RTX_SMS = (75, 80, 86, 89, 120, 121)
OLDEST = (10, 3)


class Library:
    def __init__(self, backend: str, trt: Any) -> None:
        self.backend, self.trt = backend, trt
        self.name = f"{'TensorRT-RTX' if backend == 'rtx' else 'TensorRT'} {trt.__version__}"
        self.errors: list[str] = []
        errors = self.errors

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if os.environ.get(VERBOSE):
                    print(f"[{severity.name}] {message}", file=sys.stderr)
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors.append(message)
                    del errors[:-3]

        self.logger = Logger()

    def builder(self) -> Any:
        try:
            return self.trt.Builder(self.logger)
        except TypeError:  # how the bindings report a factory that returned null
            return self.checked(None, "start its builder")

    def checked(self, value: Value | None, action: str) -> Value:
        if value is None or value is False:
            cause = " ".join(self.errors).strip() or "It gave no reason."
            self.errors.clear()
            raise TokenrtError(f"{self.name} could not {action}: {cause}")
        return value


@cache
def open_library(backend: str) -> Library:
    trt = require(MODULES[backend], "`tokenrt doctor` says how to get it; BACKEND=cpu needs none.")
    if backend == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        raise TokenrtError(
            f"TensorRT {trt.__version__} is too old; 10.3 or later is needed. "
            "On a Jetson that means JetPack 6.1 or later."
        )
    return Library(backend, trt)


def rtx_name() -> str:
    """The same text as `Library.name`, without loading TensorRT-RTX into this process."""
    return f"TensorRT-RTX {version('tensorrt-rtx')}"


def has_tensorrt() -> bool:
    """Whether the TensorRT that suits this machine's GPU is installed."""
    return gpu_present() and bool(find_spec(MODULES[best_backend(find_gpu().sm)]))


def best_backend(sm: int) -> str:
    only_rtx = not find_spec("tensorrt") and find_spec("tensorrt_rtx")
    return "rtx" if only_rtx and sm in RTX_SMS else "tensorrt"
