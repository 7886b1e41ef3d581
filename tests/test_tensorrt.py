"""The builder, plugin, engine and choice of engine: on stand-ins, and on what is real here."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from others import photos

import tokenrt
from tokenrt import TokenrtError, gpu, package
from tokenrt.backends.cpu import CpuBackend
from tokenrt.benchmarks import engines
from tokenrt.benchmarks.peers import our_bundle
from tokenrt.bundle import GRAPH, PROBE, open_bundle
from tokenrt.files import digest
from tokenrt.pipeline import gpu_check
from tokenrt.probe import Probe
from tokenrt.race.choice import build_here
from tokenrt.race.engines import ensure_engine
from tokenrt.race.records import Trial
from tokenrt.race.trial import try_candidate
from tokenrt.timing import Latencies
from tokenrt.trt import library, plugin
from tokenrt.trt.builder import graph_for_parser
from tokenrt.trt.norms import with_fp32_norms


@pytest.mark.parametrize(
    ("name", "precision", "outputs"),
    [
        ("tapped", "int8", [2]),
        ("vt", "fp16", [1, 2, 1, 1]),
        ("whole", "fp16", [1]),
        ("reworded", "int8", [1, 1, 1]),
    ],
)
def test_the_plugins_carry_a_network_from_any_thread(board, name, precision, outputs):
    bundle, board = board(name, precision)
    model, frames = tokenrt.load(bundle.folder), photos(5)
    assert "TensorRT 10.3.0 on Orin" in repr(model) and "as plugins" in repr(model)
    assert [len(each.node.output) for each in model.backend._engine.layers.values()] == outputs
    replays = board.cuda.replays
    with ThreadPoolExecutor(1) as worker:  # two whole batches, and a short one
        results = worker.submit(model.predict_batch, frames).result()
    assert board.cuda.replays == replays + 1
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
    board.milliseconds, board.gpu = lambda trial: len(trial.kinds), gpu.Gpu("Another", 87, "12.6")
    assert ensure_engine(bundle, "tensorrt", board.gpu).record.chosen.kinds == []


def test_no_plan_is_kept_when_all_miss_or_a_launch_fails(board):
    bundle, board = board("ceit")
    board.cuda.refuse_launches = True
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
    board.gpu = gpu.Gpu("T4", 75, "12.6")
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
    assert ensure(board="Orin Nano")[0] != first != ensure(multiprocessors=8)[0]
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


def test_a_convolution_always_states_its_kernel(tiny, monkeypatch):
    bundle = tiny("vt", "int8")
    model = onnx.load_from_string(bundle.read(GRAPH))
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    stated = [
        node.attribute.pop([a.name for a in node.attribute].index("kernel_shape"))
        for node in convolutions
    ]
    monkeypatch.setattr(type(bundle), "read", lambda *_: model.SerializeToString())
    nodes = graph_for_parser(bundle).graph.node
    assert [node.attribute[-1] for node in nodes if node.op_type == "Conv"] == stated


def test_verbose_shows_the_builders_log(tiny, cli, tmp_path):
    for flags in ([], ["--verbose"]):
        folder = shutil.copytree(tiny("ceit", "fp16").folder, tmp_path / f"bundle{len(flags)}")
        assert ("[VERBOSE]" in cli("build", folder, *flags)) == bool(flags)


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


def test_an_unusable_gpu_is_an_error_unless_the_cpu_is_asked_for(tiny, tmp_path, monkeypatch):
    folder = tiny("ceit", "fp16").folder
    monkeypatch.setattr(gpu, "JETSON_RELEASE", tmp_path)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(TokenrtError, match=r"cuda\.bindings.*BACKEND=cpu"):
        tokenrt.load(folder)
    assert "CPU" in repr(tokenrt.load(folder, "cpu"))


def test_an_rtx_card_probes_the_hosts_engine_and_builds_only_if_it_fails(board, monkeypatch):
    bundle, board = board("ceit")
    board.trt.has_tf32, board.trt.__version__ = False, version("tensorrt-rtx")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", board.trt)
    ensure_engine(bundle, "rtx", None)
    assert "TensorRT-RTX" in repr(tokenrt.load(bundle.folder, "rtx")) and board.trt.builds == 1
    board.gpu = replace(board.gpu, name="Another")
    board.trt.spoil = lambda kinds, outputs: board.trt.builds == 1 and outputs["logits"].fill(0)
    assert "Another" in repr(tokenrt.load(bundle.folder, "rtx")) and board.trt.builds == 2


def test_with_no_gpu_the_parser_is_a_check_and_only_an_rtx_target_keeps_an_engine(
    tiny, common, tmp_path, monkeypatch
):
    """The real TensorRT-RTX."""
    tiny("ceit", "fp16")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"onnx": common / "ceit.onnx", "out": tmp_path / "bundle"}
    assert (tokenrt.build(target="rtx40", **options) / "rtx.plan").stat().st_size > 10_000
    folder = tokenrt.build(target="orin", **options)
    assert not list(folder.glob("*.plan*"))
    model = onnx.load(folder / GRAPH)
    model.graph.node[-1].op_type = "NoSuchOp"
    (folder / GRAPH).write_bytes(content := model.SerializeToString())
    bundle = open_bundle(folder)
    bundle.manifest.files[GRAPH] = digest(content)
    with pytest.raises(TokenrtError, match="could not parse the graph"):
        build_here(bundle, "auto")


def test_a_candidate_that_crashes_is_a_failed_trial(tiny, tmp_path):
    """The real TensorRT-RTX, given a plugin that it cannot have."""
    bundle = tiny("ceit", "fp16", plugins="auto", target="orin", batch=2)
    assert try_candidate(
        bundle, "rtx", None, Trial(["Attention+LeFF"]), tmp_path / "a.plan"
    ).failure
    assert not try_candidate(bundle, "rtx", None, Trial([]), tmp_path / "b.plan").failure
    assert (tmp_path / "b.plan").stat().st_size > 10_000


@pytest.mark.parametrize("whole", [True, False])
def test_fp32_norms_compute_the_same(tiny, whole):
    bundle = tiny("ceit", "fp16")
    model = with_fp32_norms(graph_for_parser(bundle), whole)
    onnx.checker.check_model(model, full_check=True)
    assert (
        Probe.decode(bundle.read(PROBE)).mismatch(CpuBackend(model, exact_fp16=True).run, 1) is None
    )


@pytest.mark.parametrize("name", ["ceit_t", "vt_fpn_r18"])
def test_graphs_keep_the_rules_of_tensorrt_10_3(build, name):
    model = onnx.shape_inference.infer_shapes(
        with_fp32_norms(graph_for_parser(build(name, "int8"))), strict_mode=True
    )
    types = {
        each.name: each.type.tensor_type.elem_type
        for each in (*model.graph.input, *model.graph.value_info)
    }
    constants = {each.name: each for each in model.graph.initializer}
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 20)]
    for node in model.graph.node:
        if "images" in node.input:
            assert (node.op_type, types[node.output[0]]) == ("Cast", onnx.TensorProto.FLOAT)
        if node.op_type.endswith("izeLinear"):
            scale, zero = (onnx.numpy_helper.to_array(constants[each]) for each in node.input[1:])
            assert (scale.dtype, zero.dtype, zero.any()) == (np.float32, np.int8, False)
            assert (scale.astype(np.float16) > 0).all()
    assert onnx.TensorProto.UINT8 not in [
        each.type.tensor_type.elem_type for each in model.graph.output
    ]


LEAN = """
import gc, numpy as np
import tensorrt_lean_libs, tensorrt_lean_bindings as trt
from tokenrt.kernels.plan import LaunchPlan, Port
from tokenrt.trt import plugin

plan = LaunchPlan(2**31 - 1, "LeFF", (Port((197, 192)),), (Port((197, 192)),) * 2, 256, ())
plugin.loaded_plans[plan.id] = plugin.LoadedPlan(plan, [], None, np.int32([plan.id]))
plugin.register(trt)
gc.collect()
creator = trt.get_plugin_registry().get_creator(plugin.NAME, plugin.VERSION, plugin.NAMESPACE)
assert [field.name for field in creator.field_names] == ["plan"]
key = np.int32([plan.id])
fields = trt.PluginFieldCollection([trt.PluginField("plan", key, trt.PluginFieldType.INT32)])
create = trt.IPluginCreatorV3One.create_plugin  # through C++, which then owns the plugin
first = create(creator, "a", fields, trt.TensorRTPhase.BUILD)
saved = first.get_fields_to_serialize()
gc.collect()
again = create(creator, "a", saved, trt.TensorRTPhase.RUNTIME)
assert isinstance(again, trt.IPluginV3) and again.loaded.plan == plan and again.num_outputs == 2
print(trt.__version__, again.plugin_name)
"""


@pytest.mark.parametrize(("name", "version"), [("lean10", "10.3."), ("lean11", "11.")])
def test_the_real_lean_runtime_creates_the_plugin_again_from_its_fields(environment, name, version):
    settings = os.environ | {"PYTHONPATH": str(environment(name))}
    done = subprocess.run(
        [sys.executable, "-c", LEAN], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(version) and plugin.NAME in done.stdout


def test_gpu_check_fails_without_a_gpu(cli):
    if gpu.gpu_present():
        pytest.skip("this machine has a GPU")
    assert "no NVIDIA GPU" in cli("gpu-check", fails=True)
