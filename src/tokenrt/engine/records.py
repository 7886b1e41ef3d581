"""What a device records of its engines, and where."""

import os
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from tokenrt.bundle.launch_plan import TacticChoice

LOCK, SCRATCH = "plan.lock", ".candidates"
PORTABLE = "rtx.plan"  # built with no GPU, for any RTX card


@dataclass(frozen=True)
class Trial:
    kinds: list[str]  # the launch plans that run as plugins
    milliseconds: float | None = None
    failure: str | None = None
    choices: dict[int, list[TacticChoice]] = field(default_factory=dict)  # by plan
    launches: int | None = None  # if our launch plan runs the whole graph; 0 until it is tuned
    megabytes: float | None = None  # of a TensorRT engine and its activations, on the GPU

    @property
    def title(self) -> str:
        if self.launches:
            return f"one launch plan of {self.launches} launches"
        if self.launches == 0:
            return "one launch plan"
        return f"{' and '.join(self.kinds)} as plugins" if self.kinds else "no plugins"


@dataclass(frozen=True)
class EngineRecord:
    """Kept beside an engine's `.plan`, a plain TensorRT file. For `cuda`, it is all there is."""

    library: str
    gpu: str | None  # None for an engine built with no GPU, and so never probed
    graph: str
    plugins: str
    digest: str  # empty where there is no file
    chosen: Trial  # a failed one, if all failed
    trials: list[Trial]


@dataclass(frozen=True)
class Engine:
    """A bundle, built for one GPU."""

    backend: str
    path: Path
    record: EngineRecord

    @property
    def title(self) -> str:
        return f"{self.record.library} on {self.record.gpu}, with {self.record.chosen.title}"


def cache_folder() -> Path:
    """The user's cache folder or, if that is not writable, one that lasts for this process."""
    try:
        folder = user_cache_path("tokenrt", ensure_exists=True)
    except (OSError, RuntimeError):
        return Path(_temporary_folder().name)
    return folder.resolve() if is_writable(folder) else Path(_temporary_folder().name)


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tokenrt-")
