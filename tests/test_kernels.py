"""The kernels in Triton's interpreter: against float64, and against their ONNX definitions."""

import numpy as np
import onnx
import pytest
import torch
from hybrid import run_nodes, run_with_kernels
from interpreted import INTERPRETER, interpreted
from watching import Accesses

from tokenrt.bundle import GRAPH
from tokenrt.plugins.attention.reference import case as attention
from tokenrt.plugins.check import all_cases, case_checks, run_twins, twins_miss
from tokenrt.plugins.class_attention.reference import case as class_attention
from tokenrt.plugins.class_head.reference import case as class_head
from tokenrt.plugins.class_tokens.reference import case as class_tokens
from tokenrt.plugins.image_to_tokens.reference import case as image_to_tokens
from tokenrt.plugins.leff.reference import case as leff
from tokenrt.plugins.native import reference as native
from tokenrt.plugins.projector.reference import case as projector
from tokenrt.plugins.token_transformer.reference import case as token_transformer
from tokenrt.plugins.tokenizer.reference import case as tokenizer
from tokenrt.probe import probe_images

QUICK = [
    leff(32, (3, 19), (False, False)),
    leff(64, (9, 3), (True, True)),
    leff(160, (2, 5), (True, False), last_gelu=True),
    attention(64, 37, (False, False), head=32),
    attention(64, 130, (True, True)),
    class_attention(64, 21, 20, (True,) * 4, smoothed="value"),
    class_attention(128, 12, 0, (False, True, True, False)),
    class_tokens(96, 3),
    class_head(96, 45, (True,) * 3),
    image_to_tokens(64, (32, 48), (True, True)),
    image_to_tokens(32, (48, 32), (True, False), channels=32),
    image_to_tokens(64, (32, 48), (False, False), outlier=1e6),
    tokenizer((48, 37, 29), 5, False),
    tokenizer((128, 13, 23), 16, True, 100.0),
    tokenizer((2048, 7, 7), 8, False),
    projector((48, 17, 9), 5, 0.5, bias=True),
    projector((128, 7, 9), 16, 100.0),
]
NATIVE = [
    token_transformer(96, 21, (False, True, True, False)),
    native.stem((18, 26), True),
    native.max_pool((64, 6, 10), True),
    native.convolution((32, 5, 7), 32, 3, 1, (True,) * 3),
    native.convolution((64, 5, 7), 11, 1, 1, (True, False)),
    native.convolution((64, 5, 7), 64, 1, 2, (False, False)),
    native.tokenizers([(64, 12, 20), (128, 6, 10), (256, 3, 5)], 64, (True, True, False)),
    native.level((64, 6, 10), 64, (True, True)),
    native.level((256, 3, 5), 128, (False, False), is_top=True),
    native.projection((16, 64), 64, True, True),
    native.projection((64,), 45, True, False),
    native.class_map((11, 5, 7), 4),
    native.class_map((19, 3, 2), 3, "int32"),
    *native.small_passes(),
]
# Each of CeiT's widths, on a grid that is not square and has the rows for every tactic.
WIDTHS = [
    case
    for width in (192, 384, 768)
    for int8 in (False, True)
    for case in (leff(width, (2, 9), (int8, int8)), attention(width, 19, (int8, int8)))
]
WATCHED = [QUICK[at] for at in (1, 3, 4, 5, 7, 8, 9, 12, 15)] + NATIVE


def by_title(cases, *marks):
    return [pytest.param(case, id=case.title, marks=marks) for case in cases]


@pytest.mark.parametrize(
    "case", by_title(QUICK + NATIVE) + by_title(WIDTHS + all_cases(), pytest.mark.slow)
)
def test_every_tactic_matches_float64_at_batch_1_and_3(case):
    is_huge = np.prod(case.node.inputs[0].shape) > 1e6
    checks = case_checks(INTERPRETER, [case], 0, (1,) if is_huge else (1, 3))
    assert len(checks) >= 2
    assert not {title: problem for title, check in checks.items() if (problem := check())}


@pytest.mark.parametrize("shift", [0.5, 3000])
def test_a_shift_that_fp16_cannot_hold_is_applied_in_fp32(shift):
    case = leff(32, (2, 3), (False, True))
    constants, step = case.node.constants, case.node.constants["project.input_scale"]
    constants["project.shift"][:] = -shift * step
    constants["mix.bias"] += np.float16(shift * step) / constants["project.gain"].astype(np.float16)
    op, inputs = interpreted(case.node), case.inputs(1)
    mixes = [each for each in op.launcher.kernels.values() if each.function == "mix"]
    assert {each.parameters["operand"] for each in mixes} == {"*float32"}
    if shift < 1:  # a large one leaves FP16 itself too coarse to be a yardstick
        assert case.mismatch(op(inputs, next(op.every_tactic())), inputs) is None


def test_the_plain_gelu_is_near_the_exact_one_and_twins_that_differ_are_caught():
    x, results = run_twins(INTERPRETER)
    exact = torch.nn.functional.gelu(x)
    assert ((results[1] - exact).abs() <= 5e-4 + 1e-3 * x.abs()).all()
    assert twins_miss(x, results) is None
    for row, name in ((0, "GELUs"), (2, "roundings"), (4, "sums")):
        spoiled = results.clone()
        spoiled[row] *= 1.01
        assert name in twins_miss(x, spoiled)


@pytest.mark.parametrize("case", by_title(QUICK))
def test_the_check_rejects_a_slightly_wrong_or_unwritten_output(case):
    inputs = case.inputs(1)
    right = case.expected(inputs).half()
    assert case.mismatch(right, inputs) is None
    assert "error" in case.mismatch(right * 1.2, inputs)
    right[0, 0] = torch.nan
    assert "not finite" in case.mismatch(right, inputs)


def test_the_huge_values_do_overflow_fp16():
    for case in [each for each in QUICK if "huge" in each.title]:
        assert not case.expected(case.inputs(1), torch.float16).isfinite().all()


@pytest.mark.parametrize("case", by_title(WATCHED) + by_title(WIDTHS, pytest.mark.slow))
def test_programs_keep_to_their_own_memory_and_wait_before_they_touch_it(case, monkeypatch):
    accesses, op, inputs = Accesses(monkeypatch), interpreted(case.node), case.inputs(3)
    for choices in op.every_tactic():
        accesses.launches.clear()
        op(inputs, choices)
        assert accesses.launches
        accesses.check(op.plan, op.constants.nbytes, 3)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(("network", "kinds"), [("ceit", 2), ("vt", 2), ("whole", 6)])
def test_plans_match_their_definitions_in_a_network(tiny, network, kinds, precision):
    bundle = tiny(network, precision)
    model, seen = onnx.load_from_string(bundle.read(GRAPH)), set()

    def compare(node, values, output):
        defined = dict(values)
        run_nodes(model, [node], defined)
        expected = defined[node.output[0]].astype(np.float32)
        seen.add(node.op_type)
        allowed = 0.015 if precision == "int8" and network != "vt" else 0.003
        assert np.std(output - expected) < allowed * expected.std(), node.name

    for tactic, batch in ((0, 1), (-1, 3)):
        run_with_kernels(model, probe_images(bundle.manifest.size)[:batch], tactic, compare)
    assert len(seen) == kinds
