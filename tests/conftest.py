import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial, wraps
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined; the compiler's workers undo it
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel

from contextlib import ExitStack

import pytest
from hypothesis import settings

import tokenrt
from tests.support import ROOT
from tokenrt.benchmarks.video import write_clip
from tokenrt.bundle import open_bundle
from tokenrt.cuda.gpu import driver, find_gpu, gpu_present
from tokenrt.options import BuildOptions
from tokenrt.pipeline.build import make_bundle
from tokenrt.pipeline.request import resolve
from tokenrt.utils.files import digest, locked

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    """Marks the tests in gpu/, and leaves out those that are for another board."""
    board, others = os.environ.get("SOFTGPU"), []
    for item in items:
        if item.path.parent.name != "gpu":
            continue
        item.add_marker("gpu")
        quick, only = map(item.get_closest_marker, ("quick_on", "only_on"))
        if quick and board and board not in quick.args:
            item.add_marker("slow")
        if only and board not in only.args:
            others.append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the public data sets are not beside the project, in ../shared")
    return folder


@pytest.fixture(scope="session")
def common(tmp_path_factory, worker_id):
    """A folder that all workers share."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session")
def build(common):
    """A bundle, made once for all tests. Do not change it: copy it."""

    def make(model=None, precision=None, **options):
        options = BuildOptions(model, precision, **{"plugins": "off", **options})
        return make_bundle(resolve(options, common / "engines" / digest(vars(options))))

    return make


def write_small_ceit(path):
    from tests.support.networks import export, seeded
    from tokenrt.pipeline.models import ceit

    with patch.object(ceit, "DEPTH", 3):
        export(seeded(ceit.CeiT(64, 20, (48, 96))), path, opset=20, size=(48, 96))


def write_reworded(path):
    from tests.support.networks import export, seeded
    from tests.support.rewordings import Everything

    export(seeded(Everything()), path)


def write_small_segmenter(path):
    from tests.support.networks import SmallResNet, export, seeded

    export(seeded(SmallResNet()), path, opset=20)


WRITERS = {
    "whole": write_small_ceit,
    "segmenter": write_small_segmenter,
    "reworded": write_reworded,
}


@pytest.fixture(scope="session")
def tiny(common, build):
    """A bundle of one of the small networks in `others`, or in WRITERS."""
    from tests.support.networks import write_images, write_network

    def make(name, precision, **options):
        with locked(common / "tiny.lock"):
            if not (common / f"{name}.onnx").exists():
                write = WRITERS.get(name, partial(write_network, name))
                write(common / f"{name}.onnx")
            if not (common / "photos").exists():
                write_images(common / "photos", 12)
        calib = common / "photos" if precision == "int8" else None
        return build(None, precision, onnx=common / f"{name}.onnx", calib=calib, **options)

    return make


@pytest.fixture(scope="session")
def gpu():
    if not gpu_present():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("there is no GPU; `python -m tools.gpu_tests` runs this on the software one")
    return find_gpu()


@pytest.fixture
def for_gpu(gpu, tiny, tmp_path, monkeypatch):
    """A copy of a small bundle with this GPU's kernels, which nothing has tuned yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def copy(name, precision="fp16", batch=2):
        made = tiny(name, precision, plugins="auto", target=f"sm{gpu.sm}", batch=batch)
        engines = shutil.ignore_patterns("*.plan", "*.plan.json")
        return open_bundle(shutil.copytree(made.folder, tmp_path / "bundle", ignore=engines))

    return copy


@pytest.fixture(scope="session")
def tuned(gpu, tiny):
    """The folder of a small bundle that BACKEND=cuda runs, tuned once for all tests."""

    def folder(name, precision="fp16", **options):
        made = tiny(name, precision, plugins="auto", target=f"sm{gpu.sm}", **options)
        tokenrt.load(made.folder, "cuda").close()
        return made.folder

    return folder


@pytest.fixture
def driver_calls(gpu, monkeypatch):
    """How often each of the driver's functions for launching, waiting and copying is called."""
    calls, cuda = Counter(), driver()

    def counting(name, function):
        @wraps(function)
        def counted(*arguments):
            calls[name] += 1
            return function(*arguments)

        return counted

    for name in filter(re.compile("cu.*(Launch|Synchronize|Memcpy.to|Unload)").match, dir(cuda)):
        monkeypatch.setattr(cuda, name, counting(name, getattr(cuda, name)))
    return calls


@pytest.fixture
def cli(tmp_path):
    """Runs the command line in a new process and an empty folder."""

    def run(*arguments, fails=False, python=sys.executable, **settings):
        command = [python, "-m", "tokenrt", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **settings)
        assert bool(done.returncode) == fails, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from tests.support.video import need

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=need("chromium"), chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def environment():
    def find(name):
        folder = ROOT / ".venv" / "envs" / name
        if not folder.exists():
            pytest.skip("`sh tests/environments.sh` makes the environment for this test")
        return folder

    return find


@pytest.fixture
def bundle(tiny):
    return tiny("vt", "fp16").folder


@pytest.fixture
def model(bundle):
    return tokenrt.load(bundle)


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4", (90, 160), 25)


@pytest.fixture
def spawn(tmp_path):
    with ExitStack() as stack:

        def start(*command, **settings):
            process = stack.enter_context(
                subprocess.Popen(list(map(str, command)), cwd=tmp_path, text=True, **settings)
            )
            stack.callback(process.kill)
            return process

        yield start
