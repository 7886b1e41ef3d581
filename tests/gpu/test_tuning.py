"""The choice of tactics, with kernels that are wrong, fault or hang."""

import re
from contextlib import closing

import pytest

import tokenrt
from tests.support.networks import photos
from tests.support.tampering import faulting, hanging, idle, never_waiting, tamper
from tokenrt import TokenrtError
from tokenrt.bundle import PROBE
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.launch_plan import TacticChoice
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.launcher import load_kernels
from tokenrt.cuda.resident import TimedPlan
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context
from tokenrt.engine import tuner, tuning
from tokenrt.engine.judges import WholeJudge
from tokenrt.engine.tuner import Limits, Tuner
from tokenrt.engine.tuning import tune

pytestmark = pytest.mark.quick_on("orin-nano")


def plan_of(bundle, join=None):
    return bundle.compiled.plan(join or bundle.compiled.whole)


def tuned_choices(bundle, gpu, join=None):
    join = join or bundle.compiled.whole
    return tune(bundle, [join], gpu.sm)[join.plan]


def replaceable(plan, choices):
    """For each step with a choice, a kernel of its tactic that the plan can do without."""
    found = {}
    for at, (step, choice) in enumerate(zip(plan.steps, choices, strict=True)):
        for launch in step[choice.tactic]:
            others = {each.kernel for s in plan.steps for t in s for each in t} - {launch.kernel}
            if all(plan.tactics_within(others)) and at not in plan.skipped_steps(()):
                found[at] = launch.kernel
    return list(found.values())


@pytest.fixture
def chain(for_gpu, gpu):
    bundle = for_gpu("segmenter")
    probe, whole = Probe.decode(bundle.read(PROBE)), bundle.compiled.whole
    with cuda_context(), closing(Resources()) as resources:
        launcher, constants = load_kernels(bundle, gpu.sm), read_constants(bundle)[whole]
        made = TimedPlan(
            plan_of(bundle), launcher, constants, [probe.images[:2]], resources.stream()
        )
        made.judge = WholeJudge(probe, whole)
        yield made


@pytest.mark.only_on("orin-nano", "h100")  # whose clock has no noise
def test_no_single_change_beats_the_chosen_chain(chain):
    chosen = Tuner(chain, chain.judge, Limits(10, 20)).tune()
    times = [
        chain.microseconds([*chosen[:at], chosen[at]._replace(tactic=tactic), *chosen[at + 1 :]])
        for at, tactics in enumerate(chain.plan.tactics_within(chain.launcher.kernels))
        for tactic in tactics
    ]
    assert max(times) > 1.01 * min(times)
    assert chain.microseconds(chosen) <= min(times) / tuner.CLEAR_GAIN


def test_wrong_tactics_are_left_out_whether_they_come_first_or_are_fastest(for_gpu, gpu, capsys):
    bundle = for_gpu("segmenter")
    plan = plan_of(bundle)
    first = [TacticChoice(0)] * len(plan.steps)
    wrong = {*replaceable(plan, first)[:2], replaceable(plan, tuned_choices(bundle, gpu))[-1]}
    bundle = tamper(bundle, wrong, idle)
    assert wrong.isdisjoint(plan.kernels_of(tuned_choices(bundle, gpu)))
    assert "failed the probe, so others are tried" in capsys.readouterr().err
    (frame,) = photos(1)
    masks = (tokenrt.load(bundle.folder, each).predict(frame).mask for each in ("cuda", "cpu"))
    assert (next(masks) == next(masks)).mean() > 0.99


def test_a_right_tactic_is_found_even_when_the_time_is_spent(for_gpu, gpu, monkeypatch):
    monkeypatch.setattr(tuning, "TUNING_SECONDS", 0)
    bundle = for_gpu("segmenter")
    plan = plan_of(bundle)
    wrong = replaceable(plan, tuned_choices(bundle, gpu))[-1]
    assert wrong not in plan.kernels_of(tuned_choices(tamper(bundle, {wrong}, idle), gpu))


@pytest.mark.parametrize("name", ["ceit", "whole"])  # the CPU runs its head; and only its stem
def test_a_plugin_is_judged_by_the_probe_too(for_gpu, gpu, name):
    bundle = for_gpu(name)
    (join,) = bundle.compiled.plugins
    plan = plan_of(bundle, join)
    wrong = replaceable(plan, [TacticChoice(0)] * len(plan.steps))[0]
    bundle = tamper(bundle, {wrong}, idle)
    assert wrong not in plan.kernels_of(tuned_choices(bundle, gpu, join))


@pytest.mark.parametrize(("change", "cause"), [(faulting, "ILLEGAL_ADDRESS"), (hanging, "it hung")])
def test_a_fault_or_a_hang_costs_only_its_tactic(for_gpu, gpu, capsys, monkeypatch, change, cause):
    monkeypatch.setattr(tuning, "HANG_SECONDS", 2)
    bundle = for_gpu("segmenter")
    plan = plan_of(bundle)
    bad = replaceable(plan, [TacticChoice(0)] * len(plan.steps))[-1]
    assert bad not in plan.kernels_of(tuned_choices(tamper(bundle, {bad}, change), gpu))
    (left_out,) = re.findall(r"(.*) is left out: (.*)", capsys.readouterr().err)
    assert bad in left_out[0] and cause in left_out[1]


@pytest.mark.parametrize(
    ("change", "cause"), [(faulting, "no tactic of"), (idle, "no choice of tactics passed")]
)
def test_a_step_with_no_good_tactic_loses_the_backend_and_says_why(for_gpu, change, cause):
    bundle = for_gpu("segmenter")
    bundle = tamper(bundle, {plan_of(bundle).steps[0][0][0].kernel}, change)
    with pytest.raises(TokenrtError, match=cause):
        tokenrt.load(bundle.folder, "cuda")


@pytest.mark.only_on("h100", "thor")
@pytest.mark.quick_on("h100")
def test_a_fault_that_needs_overlap_costs_only_the_overlap(for_gpu, gpu, capsys):
    bundle = for_gpu("segmenter")
    assert all(each.overlaps for each in tuned_choices(bundle, gpu))
    last = {launch.kernel for step in plan_of(bundle).steps[1:] for t in step for launch in t}
    bundle = tamper(bundle, last, never_waiting)
    assert not any(each.overlaps for each in tuned_choices(bundle, gpu))
    assert "Launches will not overlap" in (said := capsys.readouterr().err)
    assert "left out" not in said
    assert "one launch plan" in repr(tokenrt.load(bundle.folder, "cuda"))


@pytest.mark.only_on("h100", "thor")
@pytest.mark.quick_on("h100")
def test_wrong_answers_that_need_overlap_cost_only_the_overlap(chain):
    fastest, run = Tuner(chain, chain.judge, Limits(10, 20)).tune(), chain.run

    def racing(choices, *rest):  # the software GPU has no races, so one is put in
        return [0 * each if choices[0].overlaps else each for each in run(choices, *rest)]

    chain.run = racing
    serial = [TacticChoice(each.tactic, overlaps=False) for each in fastest]
    assert Tuner(chain, chain.judge, Limits(10, 20)).tune() == serial


@pytest.mark.only_on("h100")
@pytest.mark.quick_on("h100")
def test_an_old_driver_gets_no_overlap(for_gpu, gpu, monkeypatch):
    monkeypatch.setenv("SOFTGPU_DRIVER_VERSION", "12020")
    assert not any(each.overlaps for each in tuned_choices(for_gpu("segmenter"), gpu))


@pytest.mark.only_on("orin-nano")
@pytest.mark.parametrize("slowdown", [200, 20_000])  # a run of about 10 ms, and of a second
def test_a_slow_plan_is_tuned_within_the_budget(for_gpu, gpu, capsys, monkeypatch, slowdown):
    monkeypatch.setenv("SOFTGPU_SLOWDOWN", str(slowdown))
    tuned_choices(for_gpu("whole"), gpu)
    said = capsys.readouterr().err
    assert 1 < float(re.search(r"Tuned in (\S+) s of GPU time", said)[1]) < 15
    assert "left out" not in said


def test_a_long_tuning_shows_its_progress(chain, monkeypatch):
    monkeypatch.setattr(tuner, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(tuner, "tell", (told := []).append)
    Tuner(chain, chain.judge, Limits(10, 20)).tune()
    for words in (r"Tuning \d+ steps", r"3 of \d+ tactics", r"1 of \d+ choices", "Tuned in"):
        assert any(re.search(words, line) for line in told)
