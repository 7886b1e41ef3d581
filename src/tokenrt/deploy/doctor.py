"""What this machine has, and the fix for each thing that is wrong."""

import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenrt.cuda.gpu import (
    JETSON_RELEASE,
    MOUNTED_MODEL,
    board_model,
    camera_names,
    find_gpu,
    gpu_present,
)
from tokenrt.errors import TokenrtError
from tokenrt.utils.extras import require
from tokenrt.utils.subprocesses import in_child

CHILD_SECONDS = 120
JETPACKS = {(36, 4): "6.1 or 6.2", (36, 5): "6.2", (38, 2): "7.0", (38, 4): "7.1", (39, 2): "7.2"}
# A flashed board may lack any of these. pycuda is compiled against the last two.
PACKAGES = ("python3-venv", "python3-libnvinfer", "python3-dev", "g++")
DLA_PACKAGE = "nvidia-l4t-dla-compiler"  # on JetPack 6, TensorRT does not import without it
TEGRA_DEVICES = (Path("/dev/nvmap"), Path("/dev/nvgpu"))
CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    fix: str = ""
    is_fatal: bool = False

    def describe(self) -> str:
        mark = "FAIL" if self.is_fatal else "note" if self.fix else "ok"
        return f"{mark:<5}{self.subject:<12}{self.found}" + (
            f"\n{'':<17}{self.fix}" if self.fix else ""
        )


def examine() -> list[Finding]:
    board = board_model() or platform.machine()
    findings = [Finding("Board", f"{board}, Python {platform.python_version()}")]
    is_jetson = JETSON_RELEASE.exists()
    if is_jetson:
        findings += [_jetpack(), _power_mode(), *_packages()]
    if is_jetson or any(each.exists() for each in TEGRA_DEVICES):
        findings += _identity(is_jetson)
    if gpu_present():
        extra = f"Run `pip install '.[{'jetson' if is_jetson else 'gpu'}]'` in the checkout."
        system = (
            f"Run `sudo apt install nvidia-jetpack` (on JetPack 6, also {DLA_PACKAGE}), and make "
            "the venv with --system-site-packages."
        )
        findings += [
            _attempt(
                "Driver",
                _driver,
                "Check that `nvidia-smi` works and that you are in the `video` group.",
            ),
            _attempt(
                "TensorRT",
                lambda: in_child(_tensorrt, CHILD_SECONDS),
                system if is_jetson else extra,
            ),
            _attempt(
                "pycuda",
                lambda: require("pycuda.driver", "").__name__,
                f"With nvcc on PATH: {extra}",
            ),
        ]
    else:
        findings.append(
            Finding("GPU", "none", "Bundles run on the CPU here, and can be made for any GPU.")
        )
    opencv = _attempt("OpenCV", lambda: require("cv2", "").__version__, _opencv_fix(is_jetson))
    return [
        *findings,
        _attempt(  # in a child, since some versions abort at import on an Orin
            "CPU runtime",
            lambda: f"ONNX Runtime {in_child(_onnx_runtime, CHILD_SECONDS)}",
            "Install another version: `pip install 'onnxruntime!=1.21.*,!=1.22.*'`.",
        ),
        opencv,
        *([] if opencv.is_fatal else [_gstreamer(is_jetson)]),
        _cameras(is_jetson),
    ]


def _attempt(subject: str, look: Callable[[], str], fix: str) -> Finding:
    try:
        return Finding(subject, look())
    except TokenrtError as error:
        return Finding(
            subject, str(error).split(" `tokenrt doctor`")[0].strip(), fix, is_fatal=True
        )


def _driver() -> str:
    gpu = find_gpu()
    found = f"CUDA {gpu.cuda}, {gpu.name}, SM {gpu.sm}"
    return f"{found} (too old for the plugins)" if gpu.sm < 80 else found


def _tensorrt() -> str:
    from tokenrt.backends.tensorrt.library import open_library

    library = open_library("tensorrt")
    library.builder()  # it imports on a driver that is too old for it, and fails only here
    return library.name


def _onnx_runtime() -> str:
    return str(require("onnxruntime", "").__version__)


def _jetpack() -> Finding:
    found = re.search(r"R(\d+).*?REVISION: (\d+)", JETSON_RELEASE.read_text())
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    text = f"{JETPACKS.get(release, 'unknown')} (Jetson Linux {release[0]}.{release[1]})"
    if found and release < min(JETPACKS):
        return Finding("JetPack", text, "It has TensorRT 8. Flash JetPack 6.1 or later.", True)
    return Finding("JetPack", text)


def _packages() -> list[Finding]:
    """A container is given the board's libraries as files, so its own package list says nothing."""
    if any(each.exists() for each in CONTAINER_MARKS):
        return []
    wanted = [*PACKAGES, DLA_PACKAGE] if "R36" in JETSON_RELEASE.read_text() else PACKAGES
    listed = _output("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n")
    if missing := [each for each in wanted if f"{each} installed" not in listed.splitlines()]:
        fix = f"Run `sudo apt install {' '.join(missing)}`."
        return [Finding("Packages", f"missing {', '.join(missing)}", fix)]
    return [Finding("Packages", "all installed")]


def _identity(has_release: bool) -> list[Finding]:
    """All Orins' GPUs have one name, so only the board's model tells whose engine is whose."""
    if has_release and board_model():
        return []
    fix = (
        f"In a container, add `-v {JETSON_RELEASE}:{JETSON_RELEASE}:ro` and "
        f"`-v /proc/device-tree/model:{MOUNTED_MODEL}:ro`."
    )
    return [Finding("Identity", "this is a Jetson, but its model or release is hidden", fix)]


def _power_mode() -> Finding:
    mode = re.search(r"Power Mode: *(\S+)", _output("nvpmodel", "-q"))
    if mode and mode[1].startswith("MAXN"):
        return Finding("Power", mode[1])
    fix = "For full speed choose MAXN with `sudo nvpmodel -m <id>`, then run `sudo jetson_clocks`."
    return Finding("Power", mode[1] if mode else "unknown", fix)


def _opencv_fix(is_jetson: bool) -> str:
    if is_jetson:
        return (
            "Use JetPack's, with its NumPy: `pip uninstall opencv-python`, `pip install 'numpy<2'`."
        )
    return "Run `pip install opencv-python`; on a server also `apt install libgl1 libglib2.0-0`."


def _gstreamer(is_jetson: bool) -> Finding:
    from tokenrt.video.gstreamer import has_gstreamer

    if not has_gstreamer():
        fix = (
            _opencv_fix(True)
            if is_jetson
            else "Only pipelines need it: use the system's python3-opencv."
        )
        return Finding("GStreamer", "not in this OpenCV", fix)
    if is_jetson and "nvarguscamerasrc" not in _output("gst-inspect-1.0", "nvarguscamerasrc"):
        return Finding(
            "GStreamer", "no NVIDIA elements", "Run `sudo apt install nvidia-l4t-gstreamer`."
        )
    return Finding("GStreamer", "in OpenCV")


def _cameras(is_jetson: bool) -> Finding:
    names = [f"/dev/{device} ({name})" for device, name in camera_names().items()]
    if names:
        return Finding("Cameras", ", ".join(names))
    csi = (
        "Enable a CSI camera with `sudo /opt/nvidia/jetson-io/jetson-io.py`. " if is_jetson else ""
    )
    return Finding("Cameras", "none", f"{csi}Files and streams work without one.")


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
