"""`make gpu-check`: whole bundles on this GPU, on each backend that is there, then every kernel."""

import tempfile
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from tokenrt.backends.frames import ALLOWED_LEVELS, open_frames
from tokenrt.backends.tensorrt.runtime import TensorRtBackend
from tokenrt.bundle import Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.cuda.gpu import Gpu, find_gpu
from tokenrt.engine.engines import ensure_engine
from tokenrt.engine.trial import open_candidate
from tokenrt.errors import TokenrtError
from tokenrt.options import BuildOptions
from tokenrt.pipeline.build import make_bundle
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.request import resolve
from tokenrt.types import Precision


def main(options: BuildOptions) -> None:
    gpu, failures = find_gpu(), 0
    chosen = options.model or options.weights or options.onnx
    demos = [replace(options, model=name) for name, spec in MODELS.items() if spec.demo_weights]
    precisions: list[Precision] = [options.precision] if options.precision else ["int8", "fp16"]
    with tempfile.TemporaryDirectory() as folder:
        for each in [options] if chosen else demos:
            # Batch 1 is tuned for a mostly idle GPU, and the large batch for a full one.
            large = 16 if each.model == "vt_fpn_r18" else 64
            batches = (options.batch,) if options.batch else (1,) if chosen else (1, large)
            for precision, batch in product(precisions, batches):
                wanted = replace(each, precision=precision, batch=batch, target=(f"sm{gpu.sm}",))
                bundle = make_bundle(resolve(wanted, Path(folder, f"{each.model}-{precision}")))
                failures += check_bundle(bundle, gpu).count(False)

    from tokenrt.plugins.check import check_kernels

    check_kernels()
    if failures:
        raise TokenrtError(f"{failures} engines failed on {gpu.name}.")


def check_bundle(bundle: Bundle, gpu: Gpu) -> list[bool]:
    obstacle = whole_plan_obstacle(bundle, gpu.sm)
    ways: list[tuple[str, str | None]] = [] if obstacle else [("cuda", None)]
    if find_spec("tensorrt"):
        ways += [("tensorrt", "off"), ("tensorrt", "on")]
    elif obstacle:
        print(f"skip {bundle.manifest.describe()}: TensorRT is not installed, and {obstacle}.")
    return [_check_engine(bundle, gpu, *way) for way in ways]


def _check_engine(bundle: Bundle, gpu: Gpu, backend: str, plugins: str | None) -> bool:
    title, counts = f"{bundle.manifest.describe()}, batch {bundle.manifest.batch}", ""
    try:
        engine = ensure_engine(bundle, backend, gpu, plugins)
        running = open_candidate(bundle, backend, gpu, engine.record.chosen, engine.path)
    except TokenrtError as error:
        print(f"FAIL {title}, on {backend}: {error}", flush=True)
        return False
    if frames := open_frames(bundle, running):
        with closing(frames):
            levels = max(map(frames.max_difference, ((1081, 1923, 4), (77, 201, 3))))
        if levels > ALLOWED_LEVELS:
            print(f"FAIL {title}: its resize or tint is {levels} grey levels off", flush=True)
            return False
    if isinstance(running, TensorRtBackend):
        layers = running.layer_names()
        reformats = sum("reformat" in name.lower() for name in layers)
        counts = f", {len(layers)} layers, {reformats} reformats"
    milliseconds = engine.record.chosen.milliseconds
    print(f"ok   {title}, {engine.title}: {milliseconds:.3f} ms{counts}", flush=True)
    return True
