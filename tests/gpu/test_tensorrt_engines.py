"""The builder, the plugin and the choice of engine, on TensorRT's stand-in and real kernels."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from torch import nn

import tokenrt
from tests.support.networks import export, photos, seeded
from tests.support.tensorrt_standin import TensorRT
from tokenrt import TokenrtError
from tokenrt.backends.tensorrt import library, plugin
from tokenrt.benchmarks import engines
from tokenrt.benchmarks.peers import our_bundle
from tokenrt.cuda.gpu import Gpu
from tokenrt.cuda.operations import KernelLaunch
from tokenrt.cuda.streams import cuda_context
from tokenrt.deploy import package
from tokenrt.deploy.inspection import inspect_bundle
from tokenrt.engine import candidates, choice, trial
from tokenrt.engine.building import build_here
from tokenrt.engine.engines import ensure_engine
from tokenrt.engine.layer_times import layer_table
from tokenrt.paint import Paint
from tokenrt.pipeline import gpu_check
from tokenrt.pipeline.models.vt import VTFPN
from tokenrt.pipeline.summary import summarise
from tokenrt.utils import subprocesses
from tokenrt.utils.files import locked
from tokenrt.utils.timing import Latencies

pytestmark = pytest.mark.quick_on("orin-nano")


@pytest.fixture
def board(for_gpu, gpu, monkeypatch):
    """Gives the bundle, and the board: its `gpu`, its `trt` and what each trial takes."""
    board = SimpleNamespace(gpu=gpu, trt=TensorRT())
    board.milliseconds = lambda trial: 9.0 if trial.launches else 3.0 - len(trial.kinds)

    def in_this_process(call):  # a child would not have the stand-in
        try:
            return call()
        except TokenrtError as error:
            raise subprocesses.ChildError(str(error)) from error

    def timed(*arguments):
        tried = trial.try_candidate(*arguments)
        return replace(tried, milliseconds=board.milliseconds(tried))

    monkeypatch.setattr(library, "find_spec", lambda name: name == "tensorrt")
    monkeypatch.setattr(choice, "find_gpu", lambda: board.gpu)
    monkeypatch.setattr(trial, "measure", lambda action: [Latencies()])
    monkeypatch.setattr(trial, "in_child", in_this_process)
    monkeypatch.setattr(candidates, "try_candidate", timed)
    library.open_library.cache_clear()

    def start(*arguments, **options):
        bundle = for_gpu(*arguments, **options)  # first, or ModelOpt would find the stand-in
        monkeypatch.setitem(sys.modules, "tensorrt", board.trt)
        return bundle, board

    yield start
    library.open_library.cache_clear()
    plugin.loaded_plans.clear()
    assert not board.trt.errors


@pytest.mark.parametrize(
    ("name", "precision", "outputs"),
    [
        ("tapped", "int8", [2]),
        ("vt", "fp16", [1, 2, 1, 1]),
        ("whole", "fp16", [1]),
        ("reworded", "int8", [1, 1, 1]),
    ],
)
def test_the_plugins_carry_a_network_from_any_thread(board, driver_calls, name, precision, outputs):
    bundle, board = board(name, precision)
    model, frames = tokenrt.load(bundle.folder), photos(5)
    assert f"TensorRT 10.3.0 on {board.gpu.name}" in repr(model) and "as plugins" in repr(model)
    assert [
        len(each.node.output) for each in model.backend._loaded.engine.layers.values()
    ] == outputs
    model.stage(frames[0])  # the first frame times the frame kernels
    driver_calls.clear()
    with ThreadPoolExecutor(1) as worker:  # two whole batches, and a short one
        results = worker.submit(model.predict_batch, frames).result()
    assert driver_calls["cuGraphLaunch"] == 1
    on_cpu = tokenrt.load(bundle.folder, "cpu").predict_batch(frames)
    for result, expected in zip(results, on_cpu, strict=True):
        if result.is_mask:
            assert (result.mask == expected.mask).mean() > 0.99
        else:
            np.testing.assert_allclose(result.logits, expected.logits, atol=0.1)
    assert not np.array_equal(results[0].output, results[2].output)


def test_auto_throws_out_a_wrong_plugin_and_a_slow_one(board, capsys):
    bundle, board = board("vt")
    board.trt.spoil = lambda kinds, outputs: "Tokenizer" in kinds and outputs["logits"].fill(0)
    assert ensure_engine(bundle, "tensorrt", board.gpu).record.chosen.kinds == [
        "ClassMap",
        "Projector",
        "Projector+Tokenizer",
    ]
    assert "Tokenizer as plugins: it failed the probe" in capsys.readouterr().err
    board.milliseconds, board.gpu = (
        lambda trial: len(trial.kinds),
        replace(board.gpu, name="Another"),
    )
    assert ensure_engine(bundle, "tensorrt", board.gpu).record.chosen.kinds == []


def test_no_plan_is_kept_when_all_miss_or_a_launch_fails(board, monkeypatch):
    bundle, board = board("ceit")
    enqueue = KernelLaunch.enqueue
    monkeypatch.setattr(
        KernelLaunch, "enqueue", lambda self, on: enqueue(replace(self, grid=(0, 0, 0)), on)
    )
    with pytest.raises(TokenrtError, match=r"(?s)cuLaunchKernelEx failed.*PLUGINS=auto"):
        ensure_engine(bundle, "tensorrt", board.gpu, "on")
    board.trt.spoil = lambda kinds, outputs: outputs["logits"].fill(np.nan)
    with pytest.raises(TokenrtError, match=r"(?s)not finite.*PRECISION=fp32"):
        tokenrt.load(bundle.folder)
    assert not list(bundle.folder.glob("*.plan"))


def test_a_plan_is_reused_until_something_changes(board, capsys):
    bundle, board = board("ceit")

    def ensure():
        library.open_library.cache_clear()
        return ensure_engine(bundle, "tensorrt", board.gpu, "off").path, capsys.readouterr().err

    path, _ = ensure()
    assert (ensure()[1], board.trt.builds) == ("", 1)
    path.write_bytes(path.read_bytes()[:100])
    assert "damaged" in ensure()[1]
    board.trt.__version__ = "11.0.0"
    assert "from TensorRT 10.3.0" in ensure()[1]
    board.gpu = Gpu("T4", 75, "12.6")
    assert "for other GPUs" in ensure()[1]
    board.trt.__version__ = "8.5.2"
    with pytest.raises(TokenrtError, match=r"JetPack 6\.1"):
        ensure()


def test_a_plan_is_for_one_kind_of_board_and_is_probed_on_each_machine(board, capsys):
    bundle, board = board("ceit")

    def ensure(**changes):
        plan = ensure_engine(bundle, "tensorrt", replace(board.gpu, **changes), "off")
        return plan.path, board.trt.builds, capsys.readouterr().err

    first = ensure()[0]
    assert ensure(board="Orin Nano")[0] != first != ensure(multiprocessors=4)[0]
    assert board.trt.timings_read == [b""] * 3
    probes = []
    board.trt.spoil = lambda kinds, outputs: probes.append(1)
    assert ensure()[1] == 3 and not probes
    assert ensure(unit="its twin")[:2] == (first, 3) and probes
    probes.clear()
    assert ensure(unit="its twin")[1] == 3 and not probes
    board.trt.spoil = lambda kinds, outputs: board.trt.builds == 3 and outputs["logits"].fill(0)
    _, builds, said = ensure(unit="a faulty twin")
    assert builds == 4 and "fails on this machine" in said
    assert board.trt.timings_read[-1] == b"timings"


def test_a_read_only_bundle_builds_into_the_cache(board, monkeypatch, tmp_path):
    bundle, board = board("ceit", batch=1)
    monkeypatch.setattr("os.access", lambda path, mode: Path(path) != bundle.folder)
    before = sorted(bundle.folder.rglob("*"))
    for _ in range(2):
        plan = ensure_engine(bundle, "tensorrt", board.gpu, "off")
    assert plan.path.is_relative_to(tmp_path / "cache") and board.trt.builds == 1
    assert sorted(bundle.folder.rglob("*")) == before


def test_a_false_from_tensorrt_is_an_error(board):
    bundle, board = board("ceit")
    board.trt.refused_ops = {"LayerNormalization"}  # as early parsers may; the build goes round it
    ensure_engine(bundle, "tensorrt", board.gpu, "off")
    model = tokenrt.load(bundle.folder)
    model.predict(photos(1)[0])
    board.trt.runs_fail = True
    with pytest.raises(TokenrtError, match="could not run the engine"):
        model.predict_batch(photos(2))


def test_a_server_gets_a_plan_without_plugins(board, tmp_path):
    bundle, _ = board("ceit")
    package.write_repository(bundle, tmp_path / "models", "auto")
    written = {each.name for each in (tmp_path / "models/bundle").iterdir()}
    assert written == {"1", "config.pbtxt", "labels.txt"}
    plan = onnx.load(tmp_path / "models/bundle/1/model.plan", format="protobuf")
    assert plugin.NAME not in {node.op_type for node in plan.graph.node}
    assert 'platform: "tensorrt_plan"' in (tmp_path / "models/bundle/config.pbtxt").read_text()


def test_gpu_check_reports_each_engine(board, capsys, monkeypatch):
    bundle, board = board("whole")
    monkeypatch.setattr(gpu_check, "find_spec", bool)
    board.trt.spoil = lambda kinds, outputs: kinds and outputs["logits"].fill(0)
    assert gpu_check.check_bundle(bundle, board.gpu) == [True, True, False]
    said = capsys.readouterr().out
    assert "one launch plan of" in said and "0 reformats" in said and "FAIL" in said


@pytest.mark.slow
def test_the_engine_benchmarks_own_logic(board, monkeypatch, tmp_path):
    def run_once(*actions, seconds):
        results = [Latencies() for _ in actions]
        for action, result in zip(actions, results, strict=True):
            assert all(np.isfinite(each).all() for each in action().values())
            result.add(0.001)
        return results

    board("ceit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(engines, "find_spec", bool)
    monkeypatch.setattr(engines, "measure", run_once)
    monkeypatch.setattr(engines, "our_bundle", lambda *arguments: our_bundle(*arguments, "off"))
    (table,) = engines.tables(["vt_r18"], [2])
    assert [row["against the faster peer"] for row in table.rows] == [1] * 4


def test_an_rtx_card_probes_the_hosts_engine_and_builds_only_if_it_fails(board, monkeypatch):
    bundle, board = board("ceit")
    board.trt.has_tf32, board.trt.__version__ = False, version("tensorrt-rtx")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", board.trt)
    ensure_engine(bundle, "rtx", None)
    assert "TensorRT-RTX" in repr(tokenrt.load(bundle.folder, "rtx")) and board.trt.builds == 1
    board.gpu = replace(board.gpu, name="Another")
    board.trt.spoil = lambda kinds, outputs: board.trt.builds == 1 and outputs["logits"].fill(0)
    assert "Another" in repr(tokenrt.load(bundle.folder, "rtx")) and board.trt.builds == 2


def test_auto_keeps_the_fastest_and_tensorrt_means_tensorrt(board):
    bundle, board = board("whole")
    board.milliseconds = lambda trial: 1.0 if trial.launches else 3.0 - len(trial.kinds)
    said = summarise(bundle, build_here(bundle, "auto"))
    assert "BACKEND=cuda: CUDA" in said and "every layer has a kernel" in said
    assert "one launch plan" in repr(tokenrt.load(bundle.folder))
    assert "as plugins" in repr(tokenrt.load(bundle.folder, "tensorrt"))
    assert board.trt.builds == 2
    build_here(bundle, "auto", "off")
    assert "no plugins" in repr(tokenrt.load(bundle.folder))


def test_when_tensorrt_is_wrong_cuda_runs_and_only_build_tries_it_again(board, capsys):
    bundle, board = board("whole")
    board.trt.spoil = lambda kinds, outputs: outputs["logits"].fill(0)
    for _ in range(2):
        assert "one launch plan" in repr(tokenrt.load(bundle.folder))
        assert "Using BACKEND=cuda. No engine of TensorRT" in capsys.readouterr().err
    assert board.trt.builds == 2
    board.trt.spoil = lambda kinds, outputs: None
    assert "as plugins" in build_here(bundle, "auto")


def test_the_summary_names_the_layers_with_no_kernel(board):
    bundle, _ = board("ceit")
    assert "in 1 plugin node" in (said := summarise(bundle, "")) and "no kernel for stem.0" in said
    with pytest.raises(TokenrtError, match=r"no kernel for stem\.0"):
        tokenrt.load(bundle.folder, "cuda")


class Plain(nn.Module):
    """Someone else's segmenter, with an activation that we have no kernel for."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Hardswish(), nn.Conv2d(8, 21, 1))

    def forward(self, x):
        return self.layers(x)


def test_other_peoples_segmenters_get_the_class_map(board, common):
    export(seeded(Plain()), common / "plain.onnx")
    bundle, _ = board("plain")
    assert bundle.compiled.kinds == ["ClassMap"] and not bundle.compiled.whole
    model, frames = tokenrt.load(bundle.folder), photos(3)
    assert "ClassMap as plugins" in repr(model)
    on_cpu = tokenrt.load(bundle.folder, "cpu").predict_batch(frames)
    for result, expected in zip(model.predict_batch(frames), on_cpu, strict=True):
        assert len(np.unique(expected.mask)) > 2 and (result.mask == expected.mask).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_vt_segments_on_either_backbone(board, common, backend):
    with locked(common / "fpn.lock"):
        if not (common / "fpn.onnx").exists():
            export(seeded(VTFPN(18, 5)), common / "fpn.onnx", opset=20, size=(32, 64))
    bundle, _ = board("fpn", "int8", batch=1)
    model = tokenrt.load(bundle.folder, backend)
    assert ("one launch plan" if backend == "cuda" else "Level+Convolution+ClassMap") in repr(model)
    (frame,) = photos(1)
    result, expected = model.predict(frame), tokenrt.load(bundle.folder, "cpu").predict(frame)
    assert result.mask.dtype == np.uint8 and (result.mask == expected.mask).mean() > 0.9


def test_closing_an_engine_frees_its_plugins_kernels_unless_another_holds_them(board):
    bundle, board = board("ceit")
    ensure_engine(bundle, "tensorrt", board.gpu, "on")
    gc.collect()
    with cuda_context() as pycuda:
        before = pycuda.mem_get_info()[0]
        first, second = (tokenrt.load(bundle.folder, "tensorrt") for _ in range(2))
        expected = first.predict(photos(1)[0]).logits
        first.close()
        gc.collect()  # the stand-in's objects refer to each other
        assert np.array_equal(second.predict(photos(1)[0]).logits, expected)
        second.close()
        board.trt.host_functions.clear()
        gc.collect()
        assert not plugin.loaded_plans and pycuda.mem_get_info()[0] >= before


def test_with_no_tensorrt_the_whole_plan_runs_and_says_so(board, capsys, monkeypatch):
    bundle, _ = board("segmenter")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "one launch plan" in repr(tokenrt.load(bundle.folder))
    assert "Using BACKEND=cuda. Cannot import tensorrt" in capsys.readouterr().err
    with pytest.raises(TokenrtError, match="Cannot import tensorrt"):
        tokenrt.load(bundle.folder, "tensorrt")


def test_tensorrts_int32_mask_is_tinted_on_the_gpu(board):
    bundle, board = board("segmenter")
    ensure_engine(bundle, "tensorrt", board.gpu, "off")
    model, frames = tokenrt.load(bundle.folder, "tensorrt"), photos(2)
    paint, staged = Paint.of(model.labels), list(map(model.stage, frames))
    results = model.answer(staged, [each.shape[:2] for each in frames], paint=paint)
    for frame, given, result in zip(frames, staged, results, strict=True):
        assert np.abs(given.picture.astype(int) - paint.tinted(frame, result.output)).max() <= 1


def test_bench_times_each_layer_of_either_backend(board):
    bundle, _ = board("whole")
    profiled = layer_table(bundle, "tensorrt").rows
    assert [row["us"] for row in profiled] == pytest.approx(range(1, len(profiled) + 1))
    ours = layer_table(bundle, "cuda").rows
    assert [row["layer"] for row in ours] == [
        op.title for op in bundle.compiled.whole.ops if op.steps
    ]
    assert all(row["us"] > 0 and row["kernels"] for row in ours)
    kept = [each for each in inspect_bundle(bundle)["engines"] if each["is_kept"]]
    assert [each["library"].split()[0] for each in kept] == ["CUDA", "TensorRT"]
    (engine,) = bundle.folder.glob("*.plan")
    assert kept[0]["milliseconds"] == 9.0
    assert kept[1]["megabytes"] == (engine.stat().st_size + 512) / 1e6
