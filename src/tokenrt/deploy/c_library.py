"""A bundle as a C library, which needs only the CUDA driver."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from tokenrt.backends.cuda import CudaBackend
from tokenrt.backends.frames import LARGEST_SIDE, GpuFrames
from tokenrt.bundle import PROBE, Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.gpu import Gpu, find_gpu, gpu_present
from tokenrt.cuda.launcher import load_kernels
from tokenrt.deploy.launch_table import NETWORK_ONLY, LaunchTable, ProbeCase
from tokenrt.engine.engines import ensure_engine
from tokenrt.errors import TokenrtError
from tokenrt.types import Size
from tokenrt.utils.console import say
from tokenrt.utils.files import write_whole

SOURCES = Path(__file__).with_name("c")
DATA = "model.bin"


def write_c_library(bundle: Bundle, folder: Path, frame: Size) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TokenrtError(f"{folder} exists. Remove it, or give another folder.")
    if not 1 <= min(frame) <= max(frame) <= LARGEST_SIDE:
        raise TokenrtError(f"RESOLUTION must be 1 to {LARGEST_SIDE} pixels a side.")
    gpu = _gpu_for(bundle)
    content = _model_file(bundle, gpu, frame)
    for source in SOURCES.iterdir():
        write_whole(folder / source.name, source.read_bytes())
    write_whole(folder / DATA, content)
    say(f"Wrote {folder}: {bundle.manifest.describe()}.")
    say(f"It takes frames of {frame[1]}x{frame[0]}, and runs on {gpu.name}. Build it with CMake.")


def _gpu_for(bundle: Bundle) -> Gpu:
    gpu = find_gpu() if gpu_present() else None
    if obstacle := whole_plan_obstacle(bundle, gpu.sm if gpu else None):
        raise TokenrtError(f"{bundle.folder} cannot be a C library: {obstacle}.")
    if not bundle.compiled.frame_kernels:
        raise TokenrtError(f"{bundle.folder} has no kernel that resizes frames. Make it again.")
    if not gpu:
        raise TokenrtError("A C library is tuned and probed for one GPU. Run this on the device.")
    return gpu


def _model_file(bundle: Bundle, gpu: Gpu, frame: Size) -> bytes:
    (choices,) = ensure_engine(bundle, "cuda", gpu).record.chosen.choices.values()
    with closing(load_kernels(bundle, gpu.sm)) as launcher:
        table = LaunchTable(bundle, launcher, choices, frame)
    backend = CudaBackend(bundle, gpu.sm, choices, "cuda")
    with closing(GpuFrames(bundle, backend, gpu)) as frames, closing(backend):
        probe = Probe.decode(bundle.read(PROBE))
        return table.encode(gpu, list(_probe_cases(table, probe, backend, frames)))


def _probe_cases(
    table: LaunchTable, probe: Probe, backend: CudaBackend, frames: GpuFrames
) -> Iterator[ProbeCase]:
    """Python's own answers, from an engine that has passed the probe. The C must give the same."""
    for image in probe.images:
        yield ProbeCase(NETWORK_ONLY, image, backend.run(image[None], [table.output])[table.output])
    for at, program in enumerate(table.programs[:NETWORK_ONLY]):
        frame, pattern = np.zeros((*table.frame, program.channels), np.uint8), probe.images[at]
        frame[program.box] = program.input_from(pattern)
        if not (staged := frames.stage(frame)):
            raise TokenrtError("This GPU cannot resize frames of that RESOLUTION.")
        yield ProbeCase(at, pattern, frames.run([staged], [table.output])[table.output])
