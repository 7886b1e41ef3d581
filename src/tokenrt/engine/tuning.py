"""Tunes plans in a child process, and retries without whatever crashed or hung it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from tokenrt.bundle import PROBE, Bundle
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.launch_plan import Join, TacticChoice
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.launcher import load_kernels
from tokenrt.cuda.resident import TimedPlan
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context
from tokenrt.engine.judges import Judge, PluginJudge, WholeJudge
from tokenrt.engine.tuner import Limits, Suspect, Tuner
from tokenrt.utils.console import say
from tokenrt.utils.subprocesses import ChildError, in_child

TacticChoices = dict[int, list[TacticChoice]]  # by plan

# GPU time. The whole-graph plan gets this much, and TensorRT's plugins share as much again.
TUNING_SECONDS = 10
HANG_SECONDS = 20  # no launch takes this long


def tune(bundle: Bundle, joins: Sequence[Join], sm: int) -> TacticChoices:
    plugins = {join.plan for join in bundle.compiled.plugins}
    sharing = 1 if joins == [bundle.compiled.whole] else len(plugins)
    limits, causes = Limits(TUNING_SECONDS / sharing, HANG_SECONDS), list[str]()
    while True:
        try:
            return in_child(partial(_tune_here, bundle, joins, sm, limits))
        except ChildError as error:
            suspect: Suspect | None = error.last_mark
            if suspect and suspect.overlaps:
                say(f"  Launches will not overlap: {error}")
                limits = replace(limits, may_overlap=False)
            elif suspect and suspect.kernels:
                say(f"  {' with '.join(suspect.kernels)} is left out: {error}")
                limits = replace(limits, banned=(*limits.banned, suspect.kernels))
            else:
                raise ChildError(". ".join([str(error), *causes[-1:]])) from error
            causes.append(str(error))


def _tune_here(bundle: Bundle, joins: Sequence[Join], sm: int, limits: Limits) -> TacticChoices:
    probe, constants = Probe.decode(bundle.read(PROBE)), read_constants(bundle)
    images = probe.batch_of(bundle.manifest.batch)
    choices = {}
    with cuda_context(), closing(Resources()) as resources:
        launcher, stream = load_kernels(bundle, sm), resources.stream()
        for join in {each.plan: each for each in joins}.values():
            plan, is_whole = bundle.compiled.plan(join), join == bundle.compiled.whole
            judge: Judge = WholeJudge(probe, join) if is_whole else PluginJudge(probe, join, bundle)
            chain = TimedPlan(plan, launcher, constants[join], judge.inputs(images), stream)
            with closing(chain):
                choices[plan.id] = Tuner(chain, judge, limits).tune()
    return choices
