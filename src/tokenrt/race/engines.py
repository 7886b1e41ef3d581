"""One backend's engine for this machine: reuse it, or try its candidates and keep the best."""

import re
import shutil
from pathlib import Path

import msgspec
from filelock import FileLock

from tokenrt.bundle import CONSTANTS, GRAPH, PLANS, Bundle
from tokenrt.console import say
from tokenrt.errors import TokenrtError
from tokenrt.files import digest, file_digest, write_whole
from tokenrt.gpu import Gpu
from tokenrt.kernels.loading import whole_plan_obstacle
from tokenrt.race.candidates import candidate_file, time_of, try_candidates
from tokenrt.race.records import (
    LOCK,
    PORTABLE,
    SCRATCH,
    Engine,
    EngineRecord,
    cache_folder,
    is_writable,
)
from tokenrt.race.trial import probe_engine
from tokenrt.trt.library import open_library, rtx_name


def ensure_engine(
    bundle: Bundle, backend: str, gpu: Gpu | None, plugins: str | None = None, retry: bool = True
) -> Engine:
    """`plugins` overrides the bundle's setting; the engine so built is the one used from then on.

    Without `retry`, a recorded failure stands.
    """
    library, manifest = _library_name(bundle, backend, gpu), bundle.manifest
    name = re.sub(r"\W+", "-", f"{backend} {gpu.identity}").lower() + ".plan" if gpu else PORTABLE
    files = [manifest.files.get(each) for each in (GRAPH, PLANS, CONSTANTS)]
    graph = digest(files, [each.plan for each in bundle.compiled.plugins], manifest.batch)
    home = bundle.folder if is_writable(bundle.folder) else cache_folder() / "plans" / graph

    def find() -> Engine | str:
        """A read-only bundle may have come with an engine."""
        built_here = (home / name).with_suffix(".plan.json").exists()
        path = (home if built_here else bundle.folder) / name
        record = _current_record(path, library, graph, plugins, retry)
        if isinstance(record, str):
            return record
        engine = Engine(backend, path, record)
        return (gpu and _failure_here(bundle, engine, gpu)) or engine

    def build(reason: str) -> Engine:
        say(f"Building an engine with {library}{f' for {gpu.name}' if gpu else ''}: {reason}.")
        scratch, mode, kept = home / SCRATCH, plugins or manifest.plugins, ""
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            portable = bundle.folder / PORTABLE
            fits = gpu and isinstance(
                _current_record(portable, library, graph, None, True), EngineRecord
            )
            trials = try_candidates(bundle, backend, gpu, mode, scratch, portable if fits else None)
            chosen = min(trials, key=time_of)
            if backend != "cuda" and not chosen.failure:
                kept = file_digest(candidate_file(scratch, chosen).replace(home / name))
        finally:
            shutil.rmtree(scratch)
        record = EngineRecord(library, gpu.name if gpu else None, graph, mode, kept, chosen, trials)
        # A failure under an override must not cost the engine that works.
        if not (chosen.failure and plugins):
            content = msgspec.json.format(msgspec.json.encode(record))
            write_whole((home / name).with_suffix(".plan.json"), content)
        if gpu:
            write_whole(_receipt(record, gpu), "")
        return Engine(backend, home / name, record)

    if isinstance(engine := find(), str):
        with FileLock(home / LOCK):  # another process may build it while we wait
            engine = build(found) if isinstance(found := find(), str) else found
    if failure := (record := engine.record).chosen.failure:
        lower = {"int8": "PRECISION=fp16", "fp16": "PRECISION=fp32", "fp32": "a newer TensorRT"}
        advice = "PLUGINS=auto" if record.plugins == "on" else lower[manifest.precision]
        raise TokenrtError(
            f"No engine of {library} can be used. With {record.chosen.title}, {failure}\n"
            f"Try {'BACKEND=tensorrt' if backend == 'cuda' else advice}."
        )
    return engine


def _failure_here(bundle: Bundle, engine: Engine, gpu: Gpu) -> str | None:
    """An engine that was copied from a like machine must pass the probe on this one too."""
    if (receipt := _receipt(engine.record, gpu)).exists():
        return None
    if engine.record.chosen.failure:
        return "the last try failed on another machine"
    if failure := probe_engine(bundle, engine, gpu):
        return f"the last one fails on this machine, where {failure}"
    write_whole(receipt, "")
    return None


def _receipt(record: EngineRecord, gpu: Gpu) -> Path:
    """It exists once the record is known to hold on this machine, with this driver."""
    return cache_folder() / "probed" / digest(msgspec.json.encode(record), vars(gpu))


def _library_name(bundle: Bundle, backend: str, gpu: Gpu | None) -> str:
    if not gpu:
        return rtx_name()
    if backend != "cuda":
        return open_library(backend).name
    if obstacle := whole_plan_obstacle(bundle, gpu.sm):
        raise TokenrtError(f"BACKEND=cuda cannot run {bundle.folder}: {obstacle}.")
    return f"CUDA {gpu.cuda}"


def _current_record(
    path: Path, library: str, graph: str, plugins: str | None, retry: bool
) -> EngineRecord | str:
    """The engine's record, or why the engine must be built."""
    try:
        record = msgspec.json.decode(path.with_suffix(".plan.json").read_bytes(), type=EngineRecord)
    except (FileNotFoundError, msgspec.MsgspecError):
        if path.exists():
            return "the last one has no record of being checked"
        others = any(path.parent.glob(f"{path.name.split('-')[0]}-*.plan.json"))
        return "the engines here are for other GPUs" if others else "there is none yet"
    if record.library != library:
        return f"the last one is from {record.library}"
    if record.graph != graph or plugins not in (None, record.plugins):
        return "the graph, its kernels or its options changed"
    if record.chosen.failure and retry:
        return "the last try failed"
    if record.digest and not (path.exists() and record.digest == file_digest(path)):
        return "the last one is missing or damaged"
    return record
