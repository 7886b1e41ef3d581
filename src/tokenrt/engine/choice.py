"""Which backend's engine runs a bundle here."""

from tokenrt.backends import Backend
from tokenrt.backends.tensorrt.library import best_backend
from tokenrt.bundle import Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.cuda.gpu import Gpu, find_gpu
from tokenrt.engine.candidates import time_of
from tokenrt.engine.engines import ensure_engine
from tokenrt.engine.records import Engine
from tokenrt.engine.trial import open_candidate
from tokenrt.errors import TokenrtError
from tokenrt.utils.console import say


def usable_gpu() -> Gpu:
    try:
        return find_gpu()
    except TokenrtError as error:
        raise TokenrtError(f"{error} BACKEND=cpu runs without the GPU.") from error


def open_on_gpu(bundle: Bundle, backend: str) -> Backend:
    gpu = usable_gpu()
    engine = choose_engine(bundle, backend, gpu, retry=False)
    chosen = engine.record.chosen
    return open_candidate(bundle, engine.backend, gpu, chosen, engine.path, engine.title)


def choose_engine(
    bundle: Bundle, backend: str, gpu: Gpu, plugins: str | None = None, retry: bool = True
) -> Engine:
    """`auto` races TensorRT's best against our launch plan for the whole graph.

    Without `retry`, one of the two that has failed here is not tried again while the other works.
    """
    if backend != "auto":
        return ensure_engine(bundle, backend, gpu, plugins if backend != "cuda" else None)
    if plugins == "off" or whole_plan_obstacle(bundle, gpu.sm):
        return ensure_engine(bundle, best_backend(gpu.sm), gpu, plugins)
    passed, failures = [], []
    for each, mode in ((best_backend(gpu.sm), plugins), ("cuda", None)):
        try:
            passed.append(ensure_engine(bundle, each, gpu, mode, retry))
        except TokenrtError as error:
            failures.append(str(error))
        if passed and passed[0].record.plugins == "off":  # an earlier `build` had PLUGINS=off
            break
    if not passed and not retry:
        return choose_engine(bundle, backend, gpu, plugins)
    if not passed:
        raise TokenrtError("\n".join(failures))
    fastest = min(passed, key=lambda engine: time_of(engine.record.chosen))
    if failures:
        say(f"Using BACKEND={fastest.backend}. {failures[0].splitlines()[0]}")
    return fastest
