"""Lists one backend's candidate engines, and tries each of them."""

import shutil
from collections.abc import Callable
from pathlib import Path

from tokenrt.bundle import Bundle
from tokenrt.cuda.gpu import Gpu
from tokenrt.engine.records import Trial
from tokenrt.engine.trial import try_candidate
from tokenrt.engine.tuning import tune
from tokenrt.errors import TokenrtError
from tokenrt.utils.console import say
from tokenrt.utils.files import digest
from tokenrt.utils.subprocesses import ChildError


def candidate_file(scratch: Path, trial: Trial) -> Path:
    return scratch / f"{digest(trial.kinds)}.plan"


def try_candidates(
    bundle: Bundle, backend: str, gpu: Gpu | None, mode: str, scratch: Path, portable: Path | None
) -> list[Trial]:
    """`portable` is an engine with no plugins that the host built, which saves building one."""

    def attempt(trial: Trial) -> Trial:
        if not trial.failure:
            trial = try_candidate(bundle, backend, gpu, trial, candidate_file(scratch, trial))
        if gpu:
            outcome = trial.failure or f"passed the probe, {trial.milliseconds:.3f} ms"
            say(f"  {trial.title}: {outcome}")
        return trial

    if backend == "cuda" and gpu:
        return [attempt(_tuned_whole_plan(bundle, gpu))]
    kinds, native = bundle.compiled.kinds, Trial([])
    if mode == "on" and bundle.manifest.plugins == "off":
        raise TokenrtError("This bundle was made with PLUGINS=off, so it has no kernels.")
    if portable and mode != "on":
        copy = shutil.copyfile(portable, candidate_file(scratch, native))
        if not (tried := attempt(native)).failure:
            return [tried]
        Path(copy).unlink()
    if not gpu or mode == "off" or not kinds or not _can_run_plugins(bundle, backend, gpu, mode):
        return [attempt(native)]
    tuned = [_tuned_plugins(bundle, gpu, kind) for kind in kinds]
    return [attempt(_together(tuned))] if mode == "on" else _each_then_together(attempt, tuned)


def _can_run_plugins(bundle: Bundle, backend: str, gpu: Gpu, mode: str) -> bool:
    if backend != "rtx" and bundle.compiled.cubins_for(gpu.sm):
        return True
    why = "TensorRT-RTX takes none" if backend == "rtx" else f"no kernels for SM {gpu.sm}"
    if mode == "on":
        raise TokenrtError(f"PLUGINS=on cannot be met: {why}. Change TARGET or PLUGINS.")
    say(f"  Plugins are not tried: {why}.")
    return False


def _each_then_together(attempt: Callable[[Trial], Trial], tuned: list[Trial]) -> list[Trial]:
    """No plugins, then each kind alone, and then all the kinds that helped."""
    native, *alone = trials = list(map(attempt, (Trial([]), *tuned)))
    # If the native engine is wrong, a kind that fails alone may be right with the others.
    helpful = [
        untried
        for untried, trial in zip(tuned, alone, strict=True)
        if not untried.failure and (native.failure or time_of(trial) < time_of(native))
    ]
    return [*trials, attempt(_together(helpful))] if len(helpful) > 1 else trials


def time_of(trial: Trial) -> float:
    return float("inf") if trial.failure else trial.milliseconds or 0.0


def _tuned_whole_plan(bundle: Bundle, gpu: Gpu) -> Trial:
    whole = bundle.compiled.whole
    assert whole
    try:
        choices = tune(bundle, [whole], gpu.sm)
    except ChildError as error:
        return Trial([], failure=str(error), launches=0)
    launches = list(bundle.compiled.plan(whole).launches(choices[whole.plan]))
    return Trial([], choices=choices, launches=len(launches))


def _tuned_plugins(bundle: Bundle, gpu: Gpu, kind: str) -> Trial:
    joins = [each for each in bundle.compiled.plugins if bundle.compiled.plan(each).kind == kind]
    try:
        return Trial([kind], choices=tune(bundle, joins, gpu.sm))
    except ChildError as error:
        return Trial([kind], failure=str(error))


def _together(trials: list[Trial]) -> Trial:
    return Trial(
        [kind for each in trials for kind in each.kinds],
        failure=next((each.failure for each in trials if each.failure), None),
        choices={plan: chosen for each in trials for plan, chosen in each.choices.items()},
    )
