"""Finding the GPU and the board's facts, and checked calls into the CUDA driver."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenrt.errors import TokenrtError
from tokenrt.files import digest

JETSON_RELEASE = Path("/etc/nv_tegra_release")
BOARD = Path("/proc/device-tree")
CAMERAS = Path("/sys/class/video4linux")
MACHINE_ID = Path("/etc/machine-id")
WSL_DRIVER = Path("/usr/lib/wsl/lib/libcuda.so.1")


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    cuda: str  # the newest CUDA that the driver runs
    multiprocessors: int = 0
    board: str = ""  # a Jetson's model: every Orin's GPU has the same name
    unit: str = ""  # tells this one from others like it

    @property
    def identity(self) -> str:
        """GPUs that agree in this may share engines."""
        return f"{self.name} {self.board} sm{self.sm} x{self.multiprocessors}"


def gpu_present() -> bool:
    """Whether the machine has an NVIDIA GPU, usable or not."""
    return JETSON_RELEASE.exists() or WSL_DRIVER.exists() or any(Path("/dev").glob("nvidia[0-9]*"))


def require(module: str, fix: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise TokenrtError(f"Cannot import {module} ({error}). {fix}") from error


def driver() -> Any:
    return require("cuda.bindings.driver", "Install tokenrt's `gpu` or `jetson` extra.")


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """cuda-bindings returns (status, *results)."""
    status, *results = function(*arguments)
    if int(status):
        raise TokenrtError(f"CUDA's {function.__name__} failed with {status.name}.")
    return results[0] if results else None


def find_gpu() -> Gpu:
    """The first visible GPU."""
    if not gpu_present():
        raise TokenrtError("This machine has no NVIDIA GPU.")
    cuda = driver()
    try:
        call(cuda.cuInit, 0)
    except RuntimeError as error:  # libcuda itself is missing
        raise TokenrtError(f"The NVIDIA driver does not load: {error}") from error
    device = call(cuda.cuDeviceGet, 0)
    names = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    major, minor, multiprocessors = (
        call(cuda.cuDeviceGetAttribute, getattr(cuda.CUdevice_attribute, name), device)
        for name in (f"CU_DEVICE_ATTRIBUTE_{each}" for each in names)
    )
    name = call(cuda.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
    version, uuid = call(cuda.cuDriverGetVersion), call(cuda.cuDeviceGetUuid, device).bytes
    return Gpu(
        name,
        10 * major + minor,
        f"{version // 1000}.{version % 1000 // 10}",
        multiprocessors,
        read_fact(BOARD / "model"),
        digest(uuid, read_fact(BOARD / "serial-number"), read_fact(MACHINE_ID)),
    )


def camera_names() -> dict[str, str]:
    return {each.name: read_fact(each / "name") for each in sorted(CAMERAS.glob("video*"))}


def read_fact(path: Path) -> str:
    """What the system keeps in a small file; nothing, where it has none."""
    try:
        return path.read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""
