"""The generated C library, compiled and called through ctypes."""

import ctypes
import shutil
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from tools.softgpu.build import build, headers_folder

WARNINGS = "-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror"
OK, BAD_ARGUMENT, CANNOT_READ, DAMAGED, WRONG_GPU, PROBE_FAILED = range(6)
BGR, BGRX = HOST, DEVICE = range(2)


class Frame(ctypes.Structure):
    _fields_ = (
        *[("pixels", c_void_p), ("width", c_int), ("height", c_int)],
        *[("pitch", c_size_t), ("format", c_int), ("memory", c_int)],
    )


def cuda_files():
    """The folder of cuda.h, and a libcuda to link with. At run time the machine's own is used."""
    driver = build().driver / "libcuda.so"
    return headers_folder(), driver


class Library:
    """Its two ways to launch are made pointers, so that their calls can be counted."""

    def __init__(self, folder: Path) -> None:
        (headers, driver), path = cuda_files(), folder / "counted.so"
        signatures = {"cuGraphLaunch": 2, "cuLaunchKernelEx": 4}
        hooks = [f"-D{name}=(*hook_{name})" for name in signatures]
        flags = ["-shared", "-fPIC", "-O2", "-isystem", headers, *hooks, "-o", path]
        subprocess.run([shutil.which("gcc"), *flags, folder / "tokenrt.c", driver], check=True)
        self.c, self.launches, self._hooks = ctypes.CDLL(path), [], []
        for name, count in signatures.items():
            self._count(name, ctypes.CFUNCTYPE(c_int, *[c_void_p] * count))
        self.c.tokenrt_error.restype = self.c.tokenrt_label.restype = c_char_p
        self.c.tokenrt_run.argtypes = c_void_p, POINTER(Frame), c_void_p, c_size_t, c_int, c_void_p
        self.c.tokenrt_enlarge_mask.argtypes = c_void_p, c_void_p, c_void_p, c_size_t

    def _count(self, name, signature):
        real = signature((name, ctypes.CDLL("libcuda.so.1")))

        def counted(*arguments):
            self.launches.append(name)
            return real(*arguments)

        self._hooks.append(hook := signature(counted))
        c_void_p.in_dll(self.c, f"hook_{name}").value = ctypes.cast(hook, c_void_p).value

    def open(self, path, device=0):
        model = c_void_p(1)
        return self.c.tokenrt_open(bytes(path), device, byref(model)), model

    @property
    def error(self):
        return self.c.tokenrt_error().decode()
