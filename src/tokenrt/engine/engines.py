"""One backend's engine for this machine: reuse it, or try its candidates and keep the best."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenrt.backends.tensorrt.library import open_library, rtx_name
from tokenrt.bundle import CONSTANTS, GRAPH, PLANS, Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.cuda.gpu import Gpu
from tokenrt.engine.candidates import candidate_file, time_of, try_candidates
from tokenrt.engine.records import (
    LOCK,
    PORTABLE,
    SCRATCH,
    Engine,
    EngineRecord,
    Trial,
    cache_folder,
    is_writable,
)
from tokenrt.engine.trial import probe_engine
from tokenrt.errors import TokenrtError
from tokenrt.types import Precision
from tokenrt.utils.console import say
from tokenrt.utils.files import digest, file_digest, locked, write_whole


def ensure_engine(
    bundle: Bundle, backend: str, gpu: Gpu | None, plugins: str | None = None, retry: bool = True
) -> Engine:
    """`plugins` overrides the bundle's setting; the engine so built is the one used from then on.

    Without `retry`, a recorded failure stands.
    """
    slot = _Slot.of(bundle, backend, gpu, plugins)
    engine = slot.find(retry)
    if isinstance(engine, str):
        with locked(slot.home / LOCK):
            engine = slot.find(retry)  # another process may have built it while we waited
            if isinstance(engine, str):
                engine = slot.build(reason=engine)
    if engine.record.chosen.failure:
        raise TokenrtError(_why_unusable(engine, bundle.manifest.precision))
    return engine


def recorded_engines(bundle: Bundle) -> Iterator[EngineRecord]:
    """Those that were built from the bundle as it is now, for any GPU."""
    for folder in dict.fromkeys([bundle.folder, _home(bundle)]):
        for path in sorted(folder.glob("*.plan.json")):
            with suppress(msgspec.MsgspecError):  # a damaged one counts as not built
                record = msgspec.json.decode(path.read_bytes(), type=EngineRecord)
                if record.graph == _graph_digest(bundle):
                    yield record


@dataclass(frozen=True)
class _Slot:
    """The place of one backend's engine for one GPU, and what a record there must match."""

    bundle: Bundle
    backend: str
    gpu: Gpu | None
    plugins: str | None
    library: str
    graph: str  # a hash of all that the engine is built from
    home: Path  # the bundle's folder, or the cache if that is read-only
    name: str

    @classmethod
    def of(cls, bundle: Bundle, backend: str, gpu: Gpu | None, plugins: str | None) -> "_Slot":
        library = _library_name(bundle, backend, gpu)
        graph, home = _graph_digest(bundle), _home(bundle)
        name = PORTABLE
        if gpu:
            name = re.sub(r"\W+", "-", f"{backend} {gpu.identity}").lower() + ".plan"
        return cls(bundle, backend, gpu, plugins, library, graph, home, name)

    def find(self, retry: bool) -> Engine | str:
        """The engine, or why it must be built."""
        path = self.home / self.name
        if not _record_path(path).exists():  # a read-only bundle may have come with one
            path = self.bundle.folder / self.name
        record = _current_record(path, self.library, self.graph, self.plugins, retry)
        if isinstance(record, str):
            return record
        engine = Engine(self.backend, path, record)
        failure = _failure_here(self.bundle, engine, self.gpu) if self.gpu else None
        return failure or engine

    def build(self, reason: str) -> Engine:
        gpu, path = self.gpu, self.home / self.name
        say(f"Building an engine with {self.library}{f' for {gpu.name}' if gpu else ''}: {reason}.")
        mode = self.plugins or self.bundle.manifest.plugins
        trials, chosen = self._race(mode)
        has_file = self.backend != "cuda" and not chosen.failure
        kept = file_digest(path) if has_file else ""
        gpu_name = gpu.name if gpu else None
        record = EngineRecord(self.library, gpu_name, self.graph, mode, kept, chosen, trials)
        # A failure under an override must not replace the record of an engine that works.
        if not (chosen.failure and self.plugins):
            write_whole(_record_path(path), msgspec.json.format(msgspec.json.encode(record)))
        if gpu:
            write_whole(_probed_marker(record, gpu), "")
        return Engine(self.backend, path, record)

    def _race(self, mode: str) -> tuple[list[Trial], Trial]:
        """Try every candidate, and move the fastest into this slot. Returns (all, fastest)."""
        scratch, portable = self.home / SCRATCH, self.bundle.folder / PORTABLE
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            found = _current_record(portable, self.library, self.graph, None, retry=True)
            usable = portable if self.gpu and isinstance(found, EngineRecord) else None
            trials = try_candidates(self.bundle, self.backend, self.gpu, mode, scratch, usable)
            chosen = min(trials, key=time_of)
            if self.backend != "cuda" and not chosen.failure:
                candidate_file(scratch, chosen).replace(self.home / self.name)
        finally:
            shutil.rmtree(scratch)
        return trials, chosen


def _graph_digest(bundle: Bundle) -> str:
    files = [bundle.manifest.files.get(each) for each in (GRAPH, PLANS, CONSTANTS)]
    return digest(files, [each.plan for each in bundle.compiled.plugins], bundle.manifest.batch)


def _home(bundle: Bundle) -> Path:
    if is_writable(bundle.folder):
        return bundle.folder
    return cache_folder() / "plans" / _graph_digest(bundle)


def _record_path(engine_file: Path) -> Path:
    return engine_file.with_suffix(".plan.json")


def _why_unusable(engine: Engine, precision: Precision) -> str:
    record = engine.record
    by_precision = {"int8": "PRECISION=fp16", "fp16": "PRECISION=fp32", "fp32": "a newer TensorRT"}
    advice = by_precision[precision]
    if engine.backend == "cuda":
        advice = "BACKEND=tensorrt"
    elif record.plugins == "on":
        advice = "PLUGINS=auto"
    return (
        f"No engine of {record.library} can be used. With {record.chosen.title}, "
        f"{record.chosen.failure}\nTry {advice}."
    )


def _failure_here(bundle: Bundle, engine: Engine, gpu: Gpu) -> str | None:
    """Why an engine copied from a similar machine cannot be used here, or None if it can."""
    if (marker := _probed_marker(engine.record, gpu)).exists():
        return None
    if engine.record.chosen.failure:
        return "the last try failed on another machine"
    if failure := probe_engine(bundle, engine, gpu):
        return f"the last one fails on this machine, where {failure}"
    write_whole(marker, "")
    return None


def _probed_marker(record: EngineRecord, gpu: Gpu) -> Path:
    """A file that exists once the record is confirmed on this machine, with this driver."""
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
        record = msgspec.json.decode(_record_path(path).read_bytes(), type=EngineRecord)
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
