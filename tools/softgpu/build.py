"""Builds the driver and pycuda, once, into a cache. It needs g++ and pip, but no CUDA toolkit."""

import hashlib
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from os import environ
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenrt.errors import TokenrtError
from tokenrt.utils.files import locked

SOURCES = Path(__file__).with_name("driver")
HEADER_WHEELS = ("nvidia-cuda-runtime==13.5.76", "nvidia-cuda-profiler-api==13.5.76")
PYCUDA = "pycuda==2026.1"
PYCUDA_NEEDS = ("pytools==2026.1.1", "platformdirs==4.16.0", "siphash24==1.9", "mako==1.4.3")

LIBRARY_FLAGS = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic")
DRIVER_FLAGS = (
    "-std=c++20",
    "-O2",
    "-march=native",
    "-fvect-cost-model=dynamic",  # vectorises the loops over a warp's lanes
    "-fno-strict-aliasing",  # a register is read as several types
    "-ffp-contract=off",  # a multiplication and an addition round twice, as the PTX says
    "-fno-math-errno",
    "-Wno-deprecated-declarations",
    "-Wno-psabi",
)
SHOWN_LOG_LINES = 30

Builder = Callable[[Path, Path], None]  # takes the headers' folder, and the folder to fill


@dataclass(frozen=True)
class Built:
    driver: Path  # the folder of libcuda.so.1
    pycuda: Path | None  # a folder for PYTHONPATH, or None if the environment has its own pycuda


def cache_folder() -> Path:
    return Path(environ.get("SOFTGPU_CACHE") or Path(sys.prefix, "softgpu")).absolute()


def headers_folder() -> Path:
    """It holds cuda.h once `build` has run."""
    return cache_folder() / f"headers-{_digest(HEADER_WHEELS)}"


def build() -> Built:
    """Each folder is named after all that it depends on, so one that exists is up to date."""
    cache = cache_folder()
    driver = cache / f"driver-{_digest(_driver_inputs())}"
    builders: dict[Path, Builder] = {driver: _build_driver}
    pycuda = None
    if not _has_own_pycuda():
        pins = _digest([PYCUDA, *PYCUDA_NEEDS, *HEADER_WHEELS])
        pycuda = cache / f"pycuda-{sys.implementation.cache_tag}-{pins}"
        builders[pycuda] = _build_pycuda
    if not all(folder.exists() for folder in builders):
        _build_missing(cache, builders)
    return Built(driver, pycuda)


def _build_missing(cache: Path, builders: dict[Path, Builder]) -> None:
    if not shutil.which("g++"):
        raise TokenrtError("The software GPU needs g++ 12 or later, and there is none on PATH.")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache / "build.lock"), ThreadPoolExecutor() as pool:
            headers = headers_folder()
            _make_once(headers, _fetch_headers)
            jobs = [
                pool.submit(_make_once, folder, partial(builder, headers))
                for folder, builder in builders.items()
            ]
            for job in jobs:
                job.result()
    except OSError as error:
        raise TokenrtError(
            f"Cannot build the software GPU: {error}. SOFTGPU_CACHE can name another folder for it."
        ) from error


def _make_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """The folder appears whole or not at all. What `fill` leaves beside it is thrown away."""
    if folder.exists():
        return
    print(f"softgpu: making {folder}", file=sys.stderr)
    with TemporaryDirectory(dir=folder.parent, prefix="unfinished-") as scratch:
        made = Path(scratch, "made")
        made.mkdir()
        fill(made)
        made.rename(folder)


def _fetch_headers(made: Path) -> None:
    wheels = made.with_name("wheels")
    _pip("install", "--target", wheels, *HEADER_WHEELS)
    for name in ("cuda.h", "cudaProfiler.h"):
        shutil.copy(next(wheels.rglob(name)), made)


def _build_driver(headers: Path, made: Path) -> None:
    # As one translation unit, since most of a small file's time goes on the standard headers.
    whole = made.with_name("whole.cpp")
    whole.write_text("".join(f'#include "{each}"\n' for each in sorted(SOURCES.glob("*.cpp"))))
    stubs = _compile_stubs(headers, made.parent)
    library = made / "libcuda.so.1"
    _run("g++", *DRIVER_FLAGS, *LIBRARY_FLAGS, "-I", headers, whole, stubs, "-o", library)
    (made / "libcuda.so").symlink_to(library.name)


def _compile_stubs(headers: Path, scratch: Path) -> Path:
    """An object with the errors' names, and a weak definition of every function of the headers.

    A function that the driver lacks thus names itself, and answers CUDA_ERROR_NOT_SUPPORTED.
    """
    declarations = _run(
        "g++", "-E", "-P", "-xc", headers / "cuda.h", headers / "cudaProfiler.h", "-I", headers
    )
    lines = ["#include <stdio.h>"]
    for function in sorted(set(re.findall(r"CUresult\s+(cu\w+)", declarations))):
        complaint = f'fputs("softgpu: the driver has no {function}\\n", stderr);'
        lines.append(f"__attribute__((weak)) int {function}(void) {{ {complaint} return 801; }}")
    lines.append("const char* softgpu_error_name(int code) {")
    for name, code in re.findall(r"(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=\s*(\d+)", declarations):
        lines.append(f'if (code == {code}) return "{name}";')
    lines.append("return NULL; }")
    source, stubs = scratch / "stubs.c", scratch / "stubs.o"
    source.write_text("\n".join(lines))
    _run("g++", "-xc", "-fPIC", "-c", source, "-o", stubs)
    return stubs


def _build_pycuda(headers: Path, made: Path) -> None:
    scratch = made.parent
    # Linking against the stubs alone means that pycuda need not wait for the driver.
    _run("g++", *LIBRARY_FLAGS, _compile_stubs(headers, scratch), "-o", scratch / "libcuda.so")
    # Without isolation it is built against the NumPy that it will run with.
    _pip("download", "--no-build-isolation", "--no-binary", "pycuda", "--dest", scratch, PYCUDA)
    source = scratch / "source"
    source.mkdir()
    _run("tar", "-xf", next(scratch.glob("pycuda-*.tar.gz")), "-C", source, "--strip-components=1")
    settings = {
        "CUDA_ROOT": str(headers),
        "CUDA_INC_DIR": [str(headers)],
        "CUDADRV_LIB_DIR": [str(scratch)],
        "CUDA_ENABLE_CURAND": False,
        "CXXFLAGS": ["-O0", "-g0"],  # it only forwards calls, and builds far sooner
    }
    lines = [f"{name} = {value!r}\n" for name, value in settings.items()]
    (source / "siteconf.py").write_text("".join(lines))
    _pip("install", "--no-build-isolation", "--target", made, source, *PYCUDA_NEEDS)


def _has_own_pycuda() -> bool:
    """A process that is already on the software GPU finds the cached one, which does not count."""
    found = find_spec("pycuda")
    return bool(found and found.origin and cache_folder() not in Path(found.origin).parents)


def _driver_inputs() -> list[str]:
    sources = [
        each.read_text() for each in sorted(SOURCES.iterdir()) if each.suffix in (".h", ".cpp")
    ]
    # The driver is compiled for this CPU's own instructions.
    cpu = Path("/proc/cpuinfo").read_text()
    features = re.findall(r"^(?:model name|flags|Features)\s*:.*", cpu, re.MULTILINE)
    return [*sources, *sorted(set(features)), platform.machine(), *DRIVER_FLAGS, *HEADER_WHEELS]


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def _pip(action: str, *arguments: str | Path) -> None:
    _run(sys.executable, "-m", "pip", action, "--quiet", "--no-deps", *arguments)


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        log = "\n".join((done.stdout + done.stderr).splitlines()[-SHOWN_LOG_LINES:])
        raise TokenrtError(
            f"The software GPU did not build. This failed:\n{' '.join(map(str, command))}\n{log}"
        )
    return done.stdout


if __name__ == "__main__":
    try:
        build()
    except TokenrtError as failure:
        sys.exit(f"error: {failure}")
