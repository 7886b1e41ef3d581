"""Which backend's engine runs a bundle here."""

from importlib.util import find_spec

from tokenrt.backends import Backend, open_backend
from tokenrt.bundle import PROBE, Bundle
from tokenrt.console import say, stage
from tokenrt.errors import TokenrtError
from tokenrt.gpu import Gpu, find_gpu, gpu_present
from tokenrt.kernels.loading import whole_plan_obstacle
from tokenrt.probe import Probe
from tokenrt.race.candidates import time_of
from tokenrt.race.engines import ensure_engine
from tokenrt.race.parsing import check_parses
from tokenrt.race.records import Engine
from tokenrt.race.trial import open_candidate
from tokenrt.trt.library import best_backend


def usable_gpu() -> Gpu:
    try:
        return find_gpu()
    except TokenrtError as error:
        raise TokenrtError(f"{error} BACKEND=cpu runs without the GPU.") from error


def open_on_gpu(bundle: Bundle, backend: str) -> Backend:
    gpu = usable_gpu()
    engine = choose_engine(bundle, backend, gpu, retry=False)
    return open_candidate(
        bundle, engine.backend, gpu, engine.record.chosen, engine.path, engine.title
    )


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
        if passed and passed[0].record.plugins == "off":  # as an earlier `build` was told
            break
    if not passed and not retry:
        return choose_engine(bundle, backend, gpu, plugins)
    if not passed:
        raise TokenrtError("\n".join(failures))
    fastest = min(passed, key=lambda engine: time_of(engine.record.chosen))
    if failures:
        say(f"Using BACKEND={fastest.backend}. {failures[0].splitlines()[0]}")
    return fastest


def build_here(bundle: Bundle, backend: str, plugins: str | None = None) -> str:
    """Build the best engine that this machine can, and say what it is."""
    if backend == "cpu":
        return "None: BACKEND=cpu runs the graph on ONNX Runtime."
    if backend == "interpreter":
        return _probe_in_interpreter(bundle)
    if backend in ("tensorrt", "cuda") or gpu_present():
        engine = choose_engine(bundle, backend, usable_gpu(), plugins)
        name = "BACKEND=cuda" if engine.backend == "cuda" else engine.path.name
        took = f"{engine.record.chosen.milliseconds:.3f} ms"
        return f"{name}: {engine.title}. It passed the probe, and takes {took}."
    later = "The device builds and checks its own on first use."
    if backend == "rtx":
        if not find_spec("tensorrt_rtx"):
            raise TokenrtError("An RTX engine needs TensorRT-RTX: pip install tensorrt-rtx")
        engine = ensure_engine(bundle, "rtx", None)
        return (
            f"{engine.path.name}: {engine.record.library}, for RTX cards. It has not run, since "
            "there is no GPU here. BACKEND=rtx probes it on first use."
        )
    if not find_spec("tensorrt_rtx"):
        return f"None, since there is no GPU here. {later}"
    return f"None, since there is no GPU here, but {check_parses(bundle)} parsed the graph. {later}"


def _probe_in_interpreter(bundle: Bundle) -> str:
    interpreter = open_backend(bundle, "interpreter")
    with stage("Running the probe in the interpreter"):
        mismatch = Probe.decode(bundle.read(PROBE)).mismatch(interpreter.run, bundle.manifest.batch)
    if mismatch:
        raise TokenrtError(f"In {interpreter.name}, {mismatch}.")
    return f"The whole graph passed the probe in {interpreter.name}."
