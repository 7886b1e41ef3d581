"""One bundle's outputs for a batch of prepared images."""

import io
import shutil
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from tokenrt.backends.tensorrt.library import has_tensorrt
from tokenrt.bundle import GRAPH, Bundle
from tokenrt.engine.opening import open_backend, uses_cpu
from tokenrt.engine.records import cache_folder
from tokenrt.model import Model
from tokenrt.utils.files import digest, write_whole

MOST_KEPT_BYTES = 500_000_000


class Runner:
    def __init__(self, bundle: Bundle, backend: str) -> None:
        manifest = bundle.manifest
        # Our kernels have no FP32, so beside them the reference runs on the CPU.
        only_ours = backend in ("cuda", "interpreter") or (backend == "auto" and not has_tensorrt())
        backend = "cpu" if only_ours and manifest.precision == "fp32" else backend
        self._bundle, self._on_cpu = bundle, uses_cpu(backend)
        self.model = Model(manifest, open_backend(bundle, backend, exact_fp16=True))
        # On the CPU, larger batches take longer for each image.
        self.batch = 1 if self._on_cpu else manifest.batch
        self._room = _room_in(self._folder) if self._keeps_outputs else 0

    def run(self, images: np.ndarray) -> np.ndarray:
        """The CPU's FP32 outputs are kept, so that the next report on these images skips them."""
        if not self._keeps_outputs:
            return self._infer(images)
        graph = self.model.manifest.files[GRAPH]
        path = self._folder / digest(graph, self.model.backend.name, images.tobytes())
        with suppress(OSError, EOFError, ValueError, BadZipFile, ZlibError), np.load(path) as kept:
            return np.asarray(kept["outputs"])
        outputs = self._infer(images)
        if self._room > 0:
            np.savez_compressed(file := io.BytesIO(), outputs=outputs)
            self._room -= file.tell()
            with suppress(OSError):  # it only saves time
                write_whole(path, file.getvalue())
        return outputs

    def as_deployed(self) -> Model:
        """The model as `predict` runs it. On the CPU, it has all cores and no FP16 rounding."""
        if not self._on_cpu:
            return self.model
        return Model(self.model.manifest, open_backend(self._bundle, "cpu"))

    @property
    def _keeps_outputs(self) -> bool:
        return self._on_cpu and self.model.manifest.precision == "fp32"

    @property
    def _folder(self) -> Path:
        return cache_folder() / "references"

    def _infer(self, images: np.ndarray) -> np.ndarray:
        starts = range(0, len(images), self.batch)
        return np.concatenate([self.model.infer(images[at : at + self.batch]) for at in starts])


def _room_in(folder: Path) -> int:
    """The bytes left in the cache folder. A full cache is emptied first."""
    try:
        used = sum(each.stat().st_size for each in folder.glob("[!.]*"))
        if used >= MOST_KEPT_BYTES:
            shutil.rmtree(folder)
        folder.mkdir(0o700, exist_ok=True)  # it holds masks of the user's images
    except OSError:
        return 0
    return MOST_KEPT_BYTES - used if used < MOST_KEPT_BYTES else MOST_KEPT_BYTES
