"""A bundle on a pretend GPU, with the stand-ins in the place of NVIDIA's software."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest
import standins

from tokenrt import TokenrtError, children, gpu, streams
from tokenrt.bundle import GRAPH, open_bundle
from tokenrt.plugins.frames import FRAME_KERNELS
from tokenrt.plugins.joining import plan_graph
from tokenrt.probe import Probe
from tokenrt.race import candidates, choice, trial, tuning
from tokenrt.staging import choice as staging
from tokenrt.timing import Latencies
from tokenrt.trt import library, plugin

GPUS = {
    "orin": gpu.Gpu("Orin", 87, "12.6", 16, "AGX Orin", "one"),
    "h100": gpu.Gpu("H100", 90, "12.6", 132),
}


def teach(cuda, bundle):
    """The source of each of the bundle's cubins."""
    sms = {each.sm for each in bundle.compiled.cubins}
    model = onnx.load_from_string(bundle.read(GRAPH))
    cuda.kernels |= plan_graph(model, bundle.manifest.batch, sms)[1].kernels
    cuda.kernels |= {kernel.name: kernel for kernel in FRAME_KERNELS.values()}
    cuda.cubins |= {bundle.read(each.file): each for each in bundle.compiled.cubins}


@pytest.fixture
def board(tiny, tmp_path, monkeypatch):
    """Gives the bundle, and the board: its `gpu`, `cuda`, `trt` and what each trial takes."""

    def start(name, precision="fp16", target="orin", tensorrt=True, batch=2):
        made = tiny(name, precision, plugins="auto", target=target, batch=batch)
        bundle = open_bundle(shutil.copytree(made.folder, tmp_path / "bundle"))
        teach(cuda := standins.Cuda(), bundle)
        board = SimpleNamespace(gpu=GPUS[target], cuda=cuda, trt=standins.TensorRT(cuda))
        board.milliseconds = lambda trial: 9.0 if trial.launches else 3.0 - len(trial.kinds)
        context = standins.make_pycuda(cuda)
        (tmp_path / "release").touch()
        monkeypatch.setattr(gpu, "JETSON_RELEASE", tmp_path / "release")
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", cuda)
        monkeypatch.setitem(sys.modules, "tensorrt", board.trt if tensorrt else None)
        monkeypatch.setattr(streams, "perf_counter", lambda: cuda.clock / 1e6)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(streams, "_primary_context", lambda: context)
        monkeypatch.setattr(library, "find_spec", lambda name: tensorrt and name == "tensorrt")
        for module in (choice, library, staging, sys.modules["tokenrt.pipeline.build"]):
            monkeypatch.setattr(module, "find_gpu", lambda: board.gpu)
        monkeypatch.setattr(trial, "measure", lambda action: [Latencies()])
        decode, marks = Probe.decode, []

        def short_probe(content):  # the interpreter is slow
            probe = decode(content)
            return Probe(probe.images[:2], probe.logits[:2], probe.masks[:2], 2 * probe.tolerance)

        def in_this_process(call, *_):
            marks[:] = [None]
            try:
                return call()
            except TokenrtError as error:
                raise children.ChildError(str(error), marks[-1]) from error
            finally:  # as the end of a process would
                cuda.queues, cuda.faulted = {each: [] for each in cuda.queues}, False
                cuda.timing, cuda.replaying = False, set()

        def timed(*arguments):
            tried = trial.try_candidate(*arguments)
            return replace(tried, milliseconds=board.milliseconds(tried))

        monkeypatch.setattr(Probe, "decode", short_probe)
        monkeypatch.setattr(tuning, "mark", marks.append)
        monkeypatch.setattr(candidates, "try_candidate", timed)
        for module in (tuning, trial):
            monkeypatch.setattr(module, "in_child", in_this_process)
        return bundle, board

    yield start
    library.open_library.cache_clear()
    plugin.loaded_plans.clear()
