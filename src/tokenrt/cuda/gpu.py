"""Finding the GPU and the board's facts, and checked calls into the CUDA driver."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tokenrt.errors import TokenrtError
from tokenrt.utils.extras import require
from tokenrt.utils.files import digest

JETSON_RELEASE = Path("/etc/nv_tegra_release")
BOARD = Path("/proc/device-tree")
MOUNTED_MODEL = Path("/etc/jetson-model")  # a container cannot see the device tree
CAMERAS = Path("/sys/class/video4linux")
MACHINE_ID = Path("/etc/machine-id")
NO_GPU_STATUSES = (34, 100)  # cuInit's, from a toolkit's stub library and with no device


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    cuda: str  # the newest CUDA that the driver runs
    multiprocessors: int = 0
    board: str = ""  # a Jetson's model: every Orin's GPU has the same name
    unit: str = ""  # a hash that tells this GPU from others of the same model
    is_integrated: bool = False  # it shares the CPU's memory, as a Jetson's does

    @property
    def identity(self) -> str:
        """GPUs with the same identity can share engines."""
        return f"{self.name} {self.board} sm{self.sm} x{self.multiprocessors}"


def gpu_present() -> bool:
    """Whether the machine has an NVIDIA GPU, usable or not."""
    # A container or a user may have the device and no working driver, which must be an error.
    has_device = JETSON_RELEASE.exists() or any(Path("/dev").glob("nvidia[0-9]*"))
    return has_device or _driver_has_gpu()


@cache
def _driver_has_gpu() -> bool:
    """Asked through ctypes, so that a missing cuda-bindings cannot hide a GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return library.cuInit(0) not in NO_GPU_STATUSES


def driver() -> Any:
    return require("cuda.bindings.driver", "Install tokenrt's `gpu` or `jetson` extra.")


def call(function: Callable[..., tuple[Any, ...]], *arguments: object, result: int = 0) -> Any:
    """Call cuda-bindings, which returns (status, *results). If it succeeds, give one result."""
    status, *results = function(*arguments)
    if int(status):
        raise TokenrtError(f"CUDA's {function.__name__} failed with {status.name}.")
    return results[result] if results else None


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

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, which, device))

    name = call(cuda.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
    version, uuid = call(cuda.cuDriverGetVersion), call(cuda.cuDeviceGetUuid, device).bytes
    return Gpu(
        name,
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        f"{version // 1000}.{version % 1000 // 10}",
        attribute("MULTIPROCESSOR_COUNT"),
        board_model(),
        digest(uuid, read_fact(BOARD / "serial-number"), read_fact(MACHINE_ID)),
        bool(attribute("INTEGRATED")),
    )


def board_model() -> str:
    return read_fact(BOARD / "model") or read_fact(MOUNTED_MODEL)


def camera_names() -> dict[str, str]:
    return {each.name: read_fact(each / "name") for each in sorted(CAMERAS.glob("video*"))}


def read_fact(path: Path) -> str:
    """The text of a small system file, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""
