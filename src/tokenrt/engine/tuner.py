"""Chooses each step's tactic, by timing on this GPU, and has the choice judged.

Launches overlap, so the steps that are fastest alone do not make the fastest chain: tactics are
timed alone first, and then in the whole plan. Steps with the same kernels, such as one layer of
every block, form a group and are chosen together.
"""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from tokenrt.bundle.launch_plan import LaunchTactic, TacticChoice
from tokenrt.cuda.resident import TimedPlan
from tokenrt.engine.judges import Judge
from tokenrt.errors import TokenrtError
from tokenrt.utils.subprocesses import mark, tell

KernelNames = tuple[str, ...]  # a tactic's kernels, which identify it in a ban
Selection = tuple[TacticChoice, ...]  # one for each group

ROUNDS = 2
CLEAR_GAIN = 0.998  # a change must cut the time to this share; a smaller gain may be noise
HOPELESS = 2  # a tactic this many times slower alone than the best is not timed in the chain
RANDOM_SELECTIONS = 20
PROGRESS_SECONDS = 3


@dataclass(frozen=True)
class Limits:
    gpu_seconds: float  # the budget for timing; when it is spent, the best so far is kept
    hang_seconds: float
    banned: tuple[KernelNames, ...] = ()
    may_overlap: bool = True


@dataclass(frozen=True)
class Suspect:
    """What the tuner was trying on the GPU, for the parent to blame if the process dies."""

    kernels: KernelNames = ()
    overlaps: bool = False


@dataclass
class StepGroup:
    steps: list[int]
    usable: list[int]  # tactics, the likeliest best first
    alone: dict[int, float] = field(default_factory=dict)  # tactic -> microseconds by itself

    @property
    def ranked(self) -> list[int]:
        return sorted(self.alone, key=self.alone.__getitem__)


class Tuner:
    def __init__(self, chain: TimedPlan, judge: Judge, limits: Limits) -> None:
        self._chain, self._judge, self._limits = chain, judge, limits
        self._groups = _groups_of(chain, limits.banned)
        self._overlaps = chain.launcher.overlaps and limits.may_overlap
        self._verdicts: dict[Selection, str | None] = {}
        self._slowest_step, self._told_at = 0.0, time.monotonic()

    def tune(self) -> list[TacticChoice]:
        tactics = sum(len(group.usable) for group in self._groups)
        tell(f"  Tuning {len(self._chain.plan.steps)} steps, with {tactics} tactics ...")
        self._time_alone()
        chosen = self._fastest_chain()
        if mismatch := self._mismatch(chosen):
            tell(f"  The fastest tactics failed the probe, so others are tried: {mismatch}")
            chosen = self._repaired(chosen, mismatch)
        tell(f"  Tuned in {self._chain.timed_seconds:.1f} s of GPU time.")
        return self._for_steps(chosen)

    def _time_alone(self) -> None:
        """Time each tactic alone, so that a crash identifies it.

        Each group's first tactic is timed even if the budget is spent.
        """
        turns = [(rank, group) for group in self._groups for rank in range(len(group.usable))]
        turns.sort(key=lambda turn: turn[0])
        for done, (rank, group) in enumerate(turns):
            if rank and self._is_out_of_time:
                return
            self._tell_progress(f"{done} of {len(turns)} tactics timed alone")
            self._time_tactic(group, group.usable[rank])

    def _time_tactic(self, group: StepGroup, tactic: int) -> None:
        start, choice = time.monotonic(), TacticChoice(tactic, overlaps=False)
        with _watched(Suspect(self._kernels(group, tactic)), self._limits.hang_seconds):
            group.alone[tactic] = self._chain.microseconds([choice], group.steps[0])
        self._slowest_step = max(self._slowest_step, time.monotonic() - start)

    def _fastest_chain(self) -> Selection:
        """Coordinate descent on the whole plan's time, starting with the slowest groups."""
        chosen = self._selection_of([group.ranked[0] for group in self._groups])
        if self._is_out_of_time:
            return chosen
        likeliest = self._selection_of([group.usable[0] for group in self._groups])
        chosen = min((chosen, likeliest), key=self._microseconds)
        weights = [len(group.steps) * min(group.alone.values()) for group in self._groups]
        order = sorted(range(len(weights)), key=weights.__getitem__, reverse=True) * ROUNDS
        for done, at in enumerate(order):
            self._tell_progress(f"{done} of {len(order)} choices timed in the whole plan")
            chosen = self._best_change(chosen, at)
        return chosen

    def _best_change(self, chosen: Selection, at: int) -> Selection:
        group = self._groups[at]
        time_limit = HOPELESS * min(group.alone.values())
        others = [
            TacticChoice(tactic, early, self._overlaps)
            for tactic in group.ranked
            for early in ((True, False) if self._overlaps else (True,))
            if group.alone[tactic] <= time_limit and (tactic, early) != chosen[at][:2]
        ]
        if not others or self._is_out_of_time:
            return chosen
        best = self._microseconds(chosen)  # timed again, since a Jetson's clock follows its load
        for choice in others:
            if self._is_out_of_time:
                break
            other = _replaced(chosen, at, choice)
            if (took := self._microseconds(other, at)) < CLEAR_GAIN * best:
                chosen, best = other, took
        return chosen

    def _repaired(self, fastest: Selection, mismatch: str) -> Selection:
        """Find a selection that passes the probe, then restore each faster tactic that passes."""
        serial = tuple(TacticChoice(choice.tactic, overlaps=False) for choice in fastest)
        if self._overlaps and not self._mismatch(serial):
            tell("  Launches will not overlap: the probe passes only without that.")
            return serial
        for group in self._groups:  # a right tactic matters more than the budget
            for tactic in sorted(set(group.usable) - group.alone.keys()):
                self._time_tactic(group, tactic)
        passing = (each for each in self._alternatives(serial) if not self._mismatch(each))
        chosen = next(passing, None)
        if chosen is None:
            raise TokenrtError(f"no choice of tactics passed the probe: {mismatch}")
        for at, group in enumerate(self._groups):
            for tactic in dict.fromkeys([serial[at].tactic, *group.ranked]):
                other = _replaced(chosen, at, TacticChoice(tactic, overlaps=False))
                if not self._mismatch(other):
                    chosen = other
                    break
                tell(f"  {' with '.join(self._kernels(group, tactic))} is left out: it is wrong.")
        overlapping = self._selection_of([choice.tactic for choice in chosen])
        return chosen if self._mismatch(overlapping) else overlapping

    def _alternatives(self, failed: Selection) -> Iterator[Selection]:
        """Selections to try: every group changed at once, then one at a time, then at random."""
        options = []
        for group, choice in zip(self._groups, failed, strict=True):
            tactics = [tactic for tactic in group.ranked if tactic != choice.tactic]
            options.append([TacticChoice(tactic, overlaps=False) for tactic in tactics])
        for changes in itertools.zip_longest(*options):
            yield tuple(new or old for new, old in zip(changes, failed, strict=True))
        for at, own in enumerate(options):
            yield from (_replaced(failed, at, choice) for choice in own)
        draw = random.Random(0).choice
        for _ in range(RANDOM_SELECTIONS):
            yield tuple(draw([old, *own]) for own, old in zip(options, failed, strict=True))

    def _mismatch(self, selection: Selection) -> str | None:
        def run_plan(asked: Sequence[int], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            with self._watching(selection, None):
                return self._chain.run(self._for_steps(selection), asked, inputs)

        if selection not in self._verdicts:
            self._tell_progress(f"{len(self._verdicts)} choices checked against the probe")
            self._verdicts[selection] = self._judge.mismatch(run_plan, self._chain.batch)
        return self._verdicts[selection]

    def _microseconds(self, selection: Selection, changed: int | None = None) -> float:
        with self._watching(selection, changed):
            return self._chain.microseconds(self._for_steps(selection))

    @contextmanager
    def _watching(self, selection: Selection, changed: int | None) -> Iterator[None]:
        kernels: KernelNames = ()
        if changed is not None:
            kernels = self._kernels(self._groups[changed], selection[changed].tactic)
        # As if every step took as long to time as the slowest did.
        seconds = self._limits.hang_seconds + self._slowest_step * len(self._chain.plan.steps)
        with _watched(Suspect(kernels, selection[0].overlaps), seconds):
            yield

    def _selection_of(self, tactics: Sequence[int]) -> Selection:
        return tuple(TacticChoice(tactic, overlaps=self._overlaps) for tactic in tactics)

    def _for_steps(self, selection: Selection) -> list[TacticChoice]:
        pairs = zip(self._groups, selection, strict=True)
        by_step = {step: choice for group, choice in pairs for step in group.steps}
        return [by_step[step] for step in sorted(by_step)]

    def _kernels(self, group: StepGroup, tactic: int) -> KernelNames:
        return _kernels_of(self._chain.plan.steps[group.steps[0]][tactic])

    @property
    def _is_out_of_time(self) -> bool:
        return self._chain.timed_seconds >= self._limits.gpu_seconds

    def _tell_progress(self, progress: str) -> None:
        if time.monotonic() - self._told_at >= PROGRESS_SECONDS:
            self._told_at = time.monotonic()
            tell(f"    {progress}")


@contextmanager
def _watched(suspect: Suspect, seconds: float) -> Iterator[None]:
    """Record the suspect and start the hang timer. An error leaves the record for the parent."""
    mark(suspect, seconds)
    yield
    mark(None)


def _groups_of(chain: TimedPlan, banned: Sequence[KernelNames]) -> list[StepGroup]:
    groups: dict[tuple[KernelNames, ...], StepGroup] = {}
    loaded = chain.plan.tactics_within(chain.launcher.kernels)
    for at, (step, tactics) in enumerate(zip(chain.plan.steps, loaded, strict=True)):
        usable = [each for each in tactics if _kernels_of(step[each]) not in banned]
        if not usable:
            raise TokenrtError(f"no tactic of {step[0][-1].kernel} runs on this GPU")
        groups.setdefault(tuple(map(_kernels_of, step)), StepGroup([], usable)).steps.append(at)
    return list(groups.values())


def _kernels_of(tactic: LaunchTactic) -> KernelNames:
    return tuple(launch.kernel for launch in tactic)


def _replaced(selection: Selection, at: int, choice: TacticChoice) -> Selection:
    return (*selection[:at], choice, *selection[at + 1 :])
