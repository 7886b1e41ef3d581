"""What this machine has, and the fix for each thing that is wrong."""

import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from tokenrt.cuda.gpu import BOARD, JETSON_RELEASE, camera_names, find_gpu, gpu_present, read_fact
from tokenrt.errors import TokenrtError
from tokenrt.utils.extras import require
from tokenrt.utils.subprocesses import in_child

CHILD_SECONDS = 120
JETPACKS = {(36, 4): "6.1 or 6.2", (36, 5): "6.2", (38, 2): "7.0", (38, 4): "7.1", (39, 2): "7.2"}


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
    board = read_fact(BOARD / "model") or platform.machine()
    findings = [Finding("Board", f"{board}, Python {platform.python_version()}")]
    is_jetson = JETSON_RELEASE.exists()
    if is_jetson:
        findings += [_jetpack(), _power_mode()]
    if gpu_present():
        extra = f"Run `pip install '.[{'jetson' if is_jetson else 'gpu'}]'` in the checkout."
        system = (
            "Run `sudo apt install nvidia-jetpack`, and make the venv with --system-site-packages."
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
