"""Builds, probes and times one candidate in a child process, so that a crash loses only it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenrt.backends import Backend
from tokenrt.backends.cuda import CudaBackend
from tokenrt.backends.tensorrt import plugin
from tokenrt.backends.tensorrt.library import open_library
from tokenrt.backends.tensorrt.runtime import TensorRtBackend
from tokenrt.bundle import PROBE, Bundle
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.gpu import Gpu
from tokenrt.cuda.streams import cuda_context
from tokenrt.engine.records import Engine, Trial, cache_folder
from tokenrt.utils.files import digest
from tokenrt.utils.subprocesses import ChildError, in_child
from tokenrt.utils.timing import measure


def open_candidate(
    bundle: Bundle, backend: str, gpu: Gpu, trial: Trial, file: Path, name: str = ""
) -> Backend:
    if backend == "cuda":
        (choices,) = trial.choices.values()
        return CudaBackend(bundle, gpu.sm, choices, name)
    plans, batch = _enable_plugins(bundle, gpu, trial), bundle.manifest.batch
    return TensorRtBackend(open_library(backend), file.read_bytes(), batch, name, plans)


def try_candidate(bundle: Bundle, backend: str, gpu: Gpu | None, trial: Trial, out: Path) -> Trial:
    """Build TensorRT's engine at `out` if it is missing. With a GPU, also probe and time it."""
    try:
        return in_child(partial(_run_trial, bundle, backend, gpu, trial, out))
    except ChildError as error:
        return replace(trial, failure=str(error))


def probe_engine(bundle: Bundle, engine: Engine, gpu: Gpu) -> str | None:
    """Probe an existing engine. Returns why it fails, or None."""
    try:
        return in_child(partial(_probe_engine, bundle, engine, gpu))
    except ChildError as error:
        return str(error)


def _probe_engine(bundle: Bundle, engine: Engine, gpu: Gpu) -> str | None:
    running = open_candidate(bundle, engine.backend, gpu, engine.record.chosen, engine.path)
    return _mismatch(running, Probe.decode(bundle.read(PROBE)), bundle.manifest.batch)


def _mismatch(running: Backend, probe: Probe, largest_batch: int) -> str | None:
    """Warm up each batch size first, so that the probe checks the captured CUDA graph."""
    for batch in {1, largest_batch}:
        running.run(probe.images[-1:].repeat(batch, 0))
    return probe.mismatch(running.run, largest_batch)


def _run_trial(bundle: Bundle, backend: str, gpu: Gpu | None, trial: Trial, out: Path) -> Trial:
    from tokenrt.backends.tensorrt.builder import build_engine, graph_for_parser

    batch = bundle.manifest.batch
    if backend != "cuda" and not out.exists():
        graph = graph_for_parser(bundle, trial.kinds)
        build = partial(build_engine, open_library(backend), graph, batch)
        if backend == "rtx" or not gpu:
            out.write_bytes(build())
        else:
            key = digest(open_library(backend).name, gpu.identity, gpu.cuda)
            timings = cache_folder() / "timings" / key
            plans = _enable_plugins(bundle, gpu, trial)
            with cuda_context():
                out.write_bytes(build(timings))
            del plans  # held until here, so that their kernels stayed loaded during the build
    if not gpu:
        return trial
    running = open_candidate(bundle, backend, gpu, trial, out)
    probe = Probe.decode(bundle.read(PROBE))
    if mismatch := _mismatch(running, probe, batch):
        return replace(trial, failure=f"it failed the probe: {mismatch}")
    images = probe.images[:1].repeat(batch, 0)
    (times,) = measure(partial(running.run, images, ["mask" if probe.masks.size else "logits"]))
    if isinstance(running, TensorRtBackend):
        trial = replace(trial, megabytes=(out.stat().st_size + running.scratch_bytes) / 1e6)
    return replace(trial, milliseconds=times.percentile_ms(50))


def _enable_plugins(bundle: Bundle, gpu: Gpu, trial: Trial) -> list[plugin.LoadedPlan]:
    if not trial.kinds:
        return []
    plugin.register(open_library("tensorrt").trt)
    return plugin.load_plans(bundle, gpu.sm, trial.choices)
