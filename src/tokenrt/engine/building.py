"""`tokenrt build`: builds the best engine that this machine can, and says what it is."""

from importlib.util import find_spec

from tokenrt.bundle import PROBE, Bundle
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.gpu import gpu_present
from tokenrt.engine.choice import choose_engine, usable_gpu
from tokenrt.engine.engines import ensure_engine
from tokenrt.engine.opening import open_backend
from tokenrt.engine.parsing import check_parses
from tokenrt.errors import TokenrtError
from tokenrt.utils.console import stage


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
