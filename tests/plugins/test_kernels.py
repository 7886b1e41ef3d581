"""The kernels in Triton's interpreter: against float64, and against their ONNX definitions."""

import numpy as np
import onnx
import pytest
import torch

from tests.support.interpreter import INTERPRETER, interpreted
from tests.support.kernel_cases import QUICK, STANDARD, VIT, by_title
from tests.support.memory_accesses import Accesses
from tests.support.mixed_runs import run_nodes, run_with_kernels
from tokenrt.bundle import GRAPH
from tokenrt.bundle.probe import probe_images
from tokenrt.plugins.attention.reference import case as attention
from tokenrt.plugins.check import case_checks, run_twins, twins_miss
from tokenrt.plugins.leff.reference import case as leff

# Each of CeiT's widths, on a grid that is not square and has the rows for every tactic.
WIDTHS = [
    case
    for width in (192, 384, 768)
    for int8 in (False, True)
    for case in (leff(width, (2, 9), (int8, int8)), attention(width, 19, (int8, int8)))
]
WATCHED = [QUICK[at] for at in (1, 3, 4, 5, 7, 8, 9, 12, 15)] + STANDARD


@pytest.mark.parametrize(
    "case",
    by_title(QUICK[7::3] + STANDARD[::3])
    + by_title(QUICK + STANDARD + VIT + WIDTHS, pytest.mark.slow),
)
def test_every_tactic_matches_float64_at_batch_1_and_3(case):
    """gpu/test_compiled_kernels.py checks the compiled kernels, and at full size."""
    checks = case_checks(INTERPRETER, [case], 0)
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
    for row, name in ((0, "GELUs"), (2, "roundings"), (4, "sums"), (6, "conversions")):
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


@pytest.mark.parametrize(
    "case", by_title(WATCHED + VIT[:2]) + by_title(WIDTHS + VIT[2:], pytest.mark.slow)
)
def test_programs_keep_to_their_own_memory_and_wait_before_they_touch_it(case, monkeypatch):
    accesses, op, inputs = Accesses(monkeypatch), interpreted(case.node), case.inputs(3)
    for choices in op.every_tactic():
        accesses.launches.clear()
        op(inputs, choices)
        assert accesses.launches
        accesses.check(op.plan, len(op.constants), 3)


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
