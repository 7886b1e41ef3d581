"""Opens a bundle on the backend that was asked for, or on the best one here."""

from typing import get_args

from tokenrt.backends import Backend
from tokenrt.bundle import Bundle
from tokenrt.cuda.gpu import gpu_present
from tokenrt.errors import TokenrtError
from tokenrt.types import BackendName
from tokenrt.utils.extras import require_host

BACKENDS = get_args(BackendName)


def uses_cpu(backend: str) -> bool:
    if backend not in BACKENDS:
        raise TokenrtError(f"There is no BACKEND {backend!r}. Choose from {', '.join(BACKENDS)}.")
    return backend == "cpu" or (backend == "auto" and not gpu_present())


def open_backend(bundle: Bundle, backend: str = "auto", exact_fp16: bool = False) -> Backend:
    if uses_cpu(backend):
        from tokenrt.backends.cpu import CpuBackend

        return CpuBackend.from_bundle(bundle, exact_fp16)
    if backend == "interpreter":
        require_host("BACKEND=interpreter")
        from tokenrt.plugins.interpreter import InterpreterBackend

        return InterpreterBackend(bundle)
    from tokenrt.engine.choice import open_on_gpu

    return open_on_gpu(bundle, backend)
