"""Chooses each step's tactic, by timing whole plans on this GPU.

Launches overlap, so the steps that are fastest alone do not make the fastest chain. Steps with
the same kernels, such as one layer of every block, are chosen together.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tokenrt.bundle import PROBE, Bundle
from tokenrt.children import ChildError, in_child, mark
from tokenrt.console import say
from tokenrt.errors import TokenrtError
from tokenrt.kernels.loading import load_kernels, read_constants
from tokenrt.kernels.plan import Choice, Join, LaunchPlan, Tactic
from tokenrt.kernels.resident import Chain
from tokenrt.probe import Probe
from tokenrt.streams import cuda_context

Choices = dict[int, list[Choice]]  # by plan
Kernels = tuple[str, ...]  # a tactic's, which is how a bad one is known

TIME_LIMIT = 600
ROUNDS = 2
CLEAR_GAIN = 0.998  # a smaller one may be the timer's noise
LEAST_TOLERANCE = 0.05  # between two tactics, as a share of the outputs' spread


def tune(bundle: Bundle, joins: Sequence[Join], sm: int) -> Choices:
    """A tactic that faults or hangs costs only itself: a new process goes on without it."""
    banned: dict[Kernels, str] = {}
    while True:
        try:
            return in_child(partial(_tune_here, bundle, joins, sm, list(banned)), TIME_LIMIT)
        except ChildError as error:
            if not error.last_mark or error.last_mark in banned:
                causes = list(banned.values())[-1:]
                raise ChildError(". ".join([str(error), *causes])) from error
            say(f"  {' with '.join(error.last_mark)} is left out: {error}")
            banned[error.last_mark] = str(error)


def _tune_here(bundle: Bundle, joins: Sequence[Join], sm: int, banned: list[Kernels]) -> Choices:
    probe, constants = Probe.decode(bundle.read(PROBE)), read_constants(bundle)
    choices = {}
    with cuda_context() as pycuda:
        launcher, stream = load_kernels(bundle, sm), pycuda.Stream()
        for join in {each.plan: each for each in joins}.values():
            plan = bundle.compiled.plan(join)
            inputs = example_inputs(plan, probe.images, bundle.manifest.batch)
            chain = Chain(plan, launcher, constants[join], inputs, stream.handle)
            choices[plan.id] = fastest_choices(chain, 2 * probe.tolerance, banned)
    return choices


def example_inputs(plan: LaunchPlan, images: np.ndarray, batch: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [
        np.resize(images, (batch, *port.shape))
        if port.dtype == "uint8"
        else random.standard_normal((batch, *port.stored_shape), np.float32).astype(port.dtype)
        for port in plan.inputs
    ]


def fastest_choices(
    chain: Chain, tolerance: float = 0, banned: Collection[Kernels] = ()
) -> list[Choice]:
    steps = chain.plan.steps
    alike: dict[tuple[Kernels, ...], list[int]] = {}
    for at, step in enumerate(steps):
        alike.setdefault(tuple(map(_kernels, step)), []).append(at)
    usable = [
        [each for each in tactics if _kernels(step[each]) not in banned]
        for step, tactics in zip(
            steps, chain.plan.tactics_within(chain.launcher.kernels), strict=True
        )
    ]
    if not all(usable):
        raise TokenrtError(f"no tactic of {steps[usable.index([])][0][-1].kernel} runs on this GPU")
    for first, *_ in alike.values():
        for tactic in usable[first]:
            _try_alone(chain, steps[first][tactic])

    chosen = [Choice(tactics[0]) for tactics in usable]
    expected = chain.run(chosen)
    best = chain.microseconds(chosen)
    for group in [*alike.values()] * ROUNDS:
        for tactic in usable[group[0]]:
            for early in (True, False) if chain.launcher.overlaps else (True,):
                other = [Choice(tactic, early) if at in group else c for at, c in enumerate(chosen)]
                if other == chosen:
                    continue
                mark(_kernels(steps[group[0]][tactic]))
                time = chain.microseconds(other)
                if time < CLEAR_GAIN * best and _agree(chain.run(other), expected, tolerance):
                    chosen, best = other, time
                mark(None)
    return chosen


def _try_alone(chain: Chain, tactic: Tactic) -> None:
    """So that a fault is laid to the tactic that caused it."""
    plan, chain.plan = chain.plan, replace(chain.plan, steps=((tactic,),), conditions=())
    mark(_kernels(tactic))
    chain.run([Choice(0)])
    mark(None)
    chain.plan = plan


def _agree(outputs: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> bool:
    def difference(a: np.ndarray, b: np.ndarray) -> float:
        if b.dtype.kind != "f":  # a mask
            return float(np.mean(a != b))
        exact = b.astype(np.float32)
        return float(
            np.sqrt(np.mean(np.square(a - exact)))
            / max(exact.std(), 1e-3 * abs(exact.mean()), 1e-9)
        )

    return all(
        each <= max(tolerance, LEAST_TOLERANCE) for each in map(difference, outputs, expected)
    )


def _kernels(tactic: Tactic) -> Kernels:
    return tuple(launch.kernel for launch in tactic)
