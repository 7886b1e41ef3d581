"""`python -m tools.softgpu.fit` fits the time model to the H100's timings, and gives its error.

It changes no file unless it is given `--write`. Only new timings from hardware call for that.
"""

import json
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import log
from pathlib import Path

import numpy as np

from tools.softgpu.boards import EIGHT_SMS, H100
from tools.softgpu.time_model import FIT, Counts, Parameters, fitted, microseconds

CALIBRATION = Path(__file__).with_name("calibration.jsonl")
ERRORS = Path(__file__).with_name("errors.json")
TIMED_ON = {"8 SMs": EIGHT_SMS, "H100": H100}
FAMILIES = ("blocks", "maps")  # transformer blocks, and convolutional maps

FIRST_GUESS = Parameters(
    launch=1.5,
    overlapped=0.8,
    memory=400,
    path=1,
    hidden=0.9,
    integer=0.4,
    issue=0.3,
    half=0.4,
    special=2.2,
    convert=1,
    tensor=1.2,
    shared=1,
    port=50,
    level2=3000,
    write=1.5,
    block=100,
    pipes=3,
    mix=2,
)
PULL_TO_FIRST_GUESS = 0.1

# No unit may be fitted as faster than it is built, or the model would promise what no GPU can do.
LOWEST = {
    "memory": 200,
    "issue": 0.2,
    "integer": 0.25,
    "half": 0.25,
    "special": 2,
    "convert": 0.5,
    "tensor": 1,
    "shared": 0.8,
    "pipes": 1,
    "mix": 1,
}
HIGHEST = {"port": 64, "level2": 5120, "hidden": 1}


@dataclass(frozen=True)
class Trial:
    """A kernel that was timed on hardware. Those of one regime and step are rival tactics."""

    counts: Counts
    regime: str
    step: str
    measured: float  # microseconds

    @property
    def timed_on(self) -> str:
        return "8 SMs" if "8 SMs" in self.regime else "H100"

    @property
    def family(self) -> str:
        return "maps" if "maps" in self.regime else "blocks"

    def predicted(self, parameters: Parameters) -> float:
        return microseconds(self.counts, TIMED_ON[self.timed_on], parameters)


@dataclass(frozen=True)
class HeldOutError:
    """The model's error on one family, when fitted to the other alone. Errors are fractions."""

    timed_on: str
    family: str
    kernels: int
    median: float
    ninetieth_percentile: float
    tactic_loss: float  # how much slower its choice of tactic is than the best, on average

    def __str__(self) -> str:
        return (
            f"{self.timed_on}, {self.family}: {self.kernels} kernels, "
            f"median error {self.median:.0%}, 90% within {self.ninetieth_percentile:.0%}; "
            f"its choice of tactic is {self.tactic_loss:.1%} slower than the best"
        )


def read_errors() -> list[HeldOutError]:
    """The stored result of `held_out_errors`."""
    return [HeldOutError(**row) for row in json.loads(ERRORS.read_text())]


def read_trials() -> list[Trial]:
    records = map(json.loads, CALIBRATION.read_text().splitlines())
    return [
        Trial(Counts.from_record(record), record["regime"], record["step"], record["measured"])
        for record in records
    ]


def log_errors(trials: Sequence[Trial], parameters: Parameters) -> np.ndarray:
    return np.array([log(trial.predicted(parameters) / trial.measured) for trial in trials])


def fit(trials: Sequence[Trial]) -> Parameters:
    """It searches the parameters' logarithms, which keeps them positive and alike in scale."""
    from scipy.optimize import least_squares

    guess = asdict(FIRST_GUESS)
    start = np.log(list(guess.values()))
    lowest = np.log([LOWEST.get(name, 1e-3) for name in guess])
    highest = np.log([HIGHEST.get(name, 1e6) for name in guess])

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        errors = log_errors(trials, Parameters(*np.exp(logarithms)))
        return np.concatenate([errors, PULL_TO_FIRST_GUESS * (logarithms - start)])

    found = least_squares(
        residuals, start, bounds=(lowest, highest), loss="soft_l1", f_scale=0.1, max_nfev=30
    )
    return Parameters(*np.exp(found.x).round(3).tolist())


def held_out_errors(trials: Sequence[Trial]) -> list[HeldOutError]:
    fits = {
        family: fit([trial for trial in trials if trial.family != family]) for family in FAMILIES
    }
    return [
        _error(trials, timed_on, family, fits[family])
        for timed_on in TIMED_ON
        for family in FAMILIES
    ]


def _error(
    trials: Sequence[Trial], timed_on: str, family: str, parameters: Parameters
) -> HeldOutError:
    tested = [trial for trial in trials if (trial.timed_on, trial.family) == (timed_on, family)]
    median, ninetieth = np.expm1(np.percentile(abs(log_errors(tested, parameters)), (50, 90)))
    figures = (median, ninetieth, _tactic_loss(tested, parameters))
    return HeldOutError(timed_on, family, len(tested), *(round(float(each), 4) for each in figures))


def _tactic_loss(trials: Sequence[Trial], parameters: Parameters) -> float:
    steps = defaultdict(list)
    for trial in trials:
        steps[trial.regime, trial.step].append(trial)
    ratios = []
    for rivals in steps.values():
        if len(rivals) > 1:
            chosen = min(rivals, key=lambda trial: trial.predicted(parameters))
            ratios.append(chosen.measured / min(trial.measured for trial in rivals))
    return float(np.mean(ratios)) - 1


def main() -> None:
    parser = ArgumentParser(prog="python -m tools.softgpu.fit", description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace fit.json and errors.json")
    options = parser.parse_args()
    trials = read_trials()
    errors = held_out_errors(trials)
    print(*errors, sep="\n")
    parameters = fit(trials)
    if options.write:
        FIT.write_text(json.dumps(asdict(parameters), indent=1) + "\n")
        ERRORS.write_text(json.dumps([asdict(row) for row in errors], indent=1) + "\n")
    elif parameters == fitted():
        print(f"The fit is the one in {FIT.name}.")
    else:
        print(f"The fit differs from {FIT.name}, which --write would replace: {parameters}")


if __name__ == "__main__":
    main()
