"""Plain ViT and DeiT: each form is fused whole, and what is not fused is explained."""

import onnx
import pytest

from tests.support.interpreter import graph_of, run_whole
from tests.support.networks import export, seeded, write_images
from tests.support.vits import Vit
from tokenrt.bundle import PROBE
from tokenrt.bundle.fused import fused_nodes
from tokenrt.bundle.probe import Probe, logit_noise
from tokenrt.calib.lower import lower
from tokenrt.calib.record import Calibration
from tokenrt.options import BuildOptions
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages import flow

TOKENS = 16
CLASS_HEAD, TOKEN_HEAD = ["ClassHead"], ["Mlp", "TokenHead"]


def rewritten(style, tmp_path, **how):
    """The rewrite itself checks that the graph still gives the same logits."""
    path = export(seeded(Vit(style)), tmp_path / "vit.onnx", **how)
    return flow.rewritten(resolve(BuildOptions(onnx=path), tmp_path / "bundle")).result


@pytest.mark.parametrize(
    ("style", "how", "ending", "tokens_left"),
    [
        ("", {"dynamic": False}, CLASS_HEAD, 1),
        ("layerscale unplaced", {}, CLASS_HEAD, 1),
        ("mask", {"dynamo": True, "opset": 18}, CLASS_HEAD, 1),
        ("tanh", {}, TOKEN_HEAD, 1),
        ("distilled", {"opset": 20}, TOKEN_HEAD, 2),
        ("mean-norm last", {}, TOKEN_HEAD, TOKENS),
        ("norm-mean", {}, TOKEN_HEAD, TOKENS),
        ("last", {}, TOKEN_HEAD, TOKENS),
    ],
)
def test_it_is_fused_whole_and_ends_on_the_tokens_that_are_read(
    style, how, ending, tokens_left, tmp_path
):
    model = onnx.load_from_string(rewritten(style, tmp_path, **how).content)
    kinds = [node.op_type for node in model.graph.node]
    assert kinds == ["PatchTokens", "Attention", "Mlp", "Attention", *ending]
    assert all(
        value >= 0 for each in fused_nodes(model).values() for value in each.attributes.values()
    )
    assert fused_nodes(model)["attention1"].output.shape[0] == tokens_left


@pytest.mark.parametrize(
    ("style", "kind", "cause"),
    [
        ("reduced", "Attention", "reduced-key"),
        ("causal mask", "Attention", "a bias or a mask"),
        ("sequence-first", "Mlp", "the batch is not its input's first axis"),
        ("relu", "Mlp", "Relu, not Gelu"),
    ],
)
def test_a_block_that_stays_native_says_why(style, kind, cause, tmp_path):
    (note,) = (each for each in rewritten(style, tmp_path).notes if "stays native" in each)
    assert note.startswith(f"{kind} stays native in 2 places") and cause in note


def test_the_share_that_is_not_int8_is_explained(tmp_path):
    content = rewritten("", tmp_path).content
    assert lower(content, "fp16", Calibration()).why_not_int8 == ""
    lowered = lower(content, "int8", Calibration(sensitivity={"patches": 0.1}))
    work = {each.name: each.multiply_adds for each in lowered.layers}
    share = work["patches"] / sum(work.values())
    assert f"{share:.1%} fell back to FP16 to keep accuracy" in lowered.why_not_int8
    assert f"{1 - share:.1%} is in layers so small" in lowered.why_not_int8


@pytest.mark.parametrize(
    "style", ["distilled layerscale", pytest.param("norm-mean tanh", marks=pytest.mark.slow)]
)
def test_its_int8_plan_passes_the_probe_in_the_interpreter(style, build, tmp_path):
    path = export(seeded(Vit(style)), tmp_path / "vit.onnx")
    bundle = build(None, "int8", onnx=path, calib=write_images(tmp_path / "photos", 12))
    assert bundle.manifest.int8_share > 0.5 and not bundle.manifest.without_kernel
    probe = Probe.decode(bundle.read(PROBE))
    logits = run_whole(graph_of(bundle), probe.images[:3])
    assert logit_noise(logits, probe.logits[:3]) < probe.tolerance
