"""What is real of TensorRT here: TensorRT-RTX's builder, the lean runtime, and 10.3's rules."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tokenrt
from tokenrt import TokenrtError
from tokenrt.backends.cpu import CpuBackend
from tokenrt.backends.tensorrt import plugin
from tokenrt.backends.tensorrt.builder import graph_for_parser
from tokenrt.backends.tensorrt.norms import with_fp32_norms
from tokenrt.bundle import GRAPH, PROBE, open_bundle
from tokenrt.bundle.probe import Probe
from tokenrt.cuda import gpu
from tokenrt.engine.building import build_here
from tokenrt.engine.records import Trial
from tokenrt.engine.trial import try_candidate
from tokenrt.utils.files import digest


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


def test_an_unusable_gpu_is_an_error_unless_the_cpu_is_asked_for(tiny, tmp_path, monkeypatch):
    folder = tiny("ceit", "fp16").folder
    monkeypatch.setattr(gpu, "JETSON_RELEASE", tmp_path)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(TokenrtError, match=r"cuda\.bindings.*BACKEND=cpu"):
        tokenrt.load(folder)
    assert "CPU" in repr(tokenrt.load(folder, "cpu"))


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
from tokenrt.backends.tensorrt import plugin
from tokenrt.bundle.launch_plan import LaunchPlan, Port

plan = LaunchPlan(2**31 - 1, "LeFF", (Port((197, 192)),), (Port((197, 192)),) * 2, 256, ())
held = plugin.loaded_plans[plan.id] = plugin.LoadedPlan(plan, [], None, np.int32([plan.id]))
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
