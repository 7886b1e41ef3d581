"""Finds the cheapest FP16 fallback that is shown to keep a task's score within a budget."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from tokenrt.calib.answers import Answerer
from tokenrt.calib.cost import Costs
from tokenrt.calib.layers import open_with_layers
from tokenrt.calib.policy import fallback_order, fewest, int8_share, with_fp16_fallback
from tokenrt.calib.record import Calibration
from tokenrt.calib.tolerance import Tolerances
from tokenrt.data import metrics
from tokenrt.data.confusion import Pairs, confusion_of, why_wrong
from tokenrt.data.datasets import Dataset
from tokenrt.data.images import fingerprint
from tokenrt.errors import TokenrtError
from tokenrt.preprocess import Fit, preprocess
from tokenrt.result import ResultMaker
from tokenrt.types import Precision, Size
from tokenrt.utils.console import progress, say
from tokenrt.utils.parallel import in_parallel

FEWEST_IMAGES = 12
MOST_PIXELS = 55_000_000  # in each of the first two parts: 1,096 images of 224x224
MOST_PARTS = 10  # all three parts together hold at most this many times that limit

Drop = tuple[float, float, float]  # the drop, and the low and high ends of its 95% interval


class Scorer:
    """Scores choices on three parts of the labelled images that calibration did not use."""

    def __init__(
        self,
        rewritten: bytes,
        results: ResultMaker,
        data: Dataset,
        fit: Fit,
        size: Size,
        used: Collection[str],
    ) -> None:
        self.rewritten, self._results, self._fit, self._size = rewritten, results, fit, size
        self.is_classifier = not callable(data.examples[0].truth)
        self.parts, self.fingerprints = _parts(data, size, used)
        self._counts: dict[tuple[object, int], np.ndarray] = {}
        self._confusion: Pairs = Counter()  # FP32's

    def images_in(self, parts: range) -> int:
        return sum(len(self.parts[part]) for part in parts)

    def drop(self, calibration: Calibration, parts: range) -> Drop:
        fp32 = np.concatenate([self._image_counts(None, part) for part in parts])
        if cause := why_wrong(self._confusion, self._results.labels):
            raise TokenrtError(f"MAX_DROP cannot be judged, since FP32 itself is wrong: {cause}.")
        int8 = np.concatenate([self._image_counts(calibration, part) for part in parts])
        return metrics.paired_drop(fp32, int8, self.is_classifier)

    def least_spread(self, parts: range) -> float:
        """How far the interval reaches above the drop even if no answer changes."""
        no_change = np.ones((self.images_in(parts), 3, 1))
        return round(metrics.paired_drop(no_change, no_change, self.is_classifier)[2], 6)

    def expected_spread(self, spread: float, seen: range, unseen: range) -> float:
        """Predict the interval's reach above the drop on the unseen parts, from the seen ones."""
        if spread <= self.least_spread(seen) + 1e-6:
            return self.least_spread(unseen)
        return float(spread * np.sqrt(self.images_in(seen) / self.images_in(unseen)))

    def _image_counts(self, calibration: Calibration | None, part: int) -> np.ndarray:
        """Each image's `metrics.count` in INT8, or in FP32 if `calibration` is None."""
        key = (calibration and tuple(calibration.choices.items()), part)
        if key in self._counts:
            return self._counts[key]
        data = self.parts[part]
        precision: Precision = "int8" if calibration else "fp32"
        answerer = Answerer.at(
            self.rewritten, self._results, precision, calibration or Calibration()
        )

        def score(index: int) -> tuple[np.ndarray, Pairs]:
            image, truth = data.read(index)
            answer = answerer(preprocess(image, self._fit, self._size))
            pairs: Pairs = Counter() if calibration else confusion_of(answer, truth)
            return metrics.count(answer, truth, len(data.classes)), pairs

        counts = []
        for count, pairs in progress(in_parallel(score, range(len(data))), "scoring", len(data)):
            counts.append(count)
            self._confusion.update(pairs)
        self._counts[key] = np.stack(counts)
        return self._counts[key]


def search(scorer: Scorer, ranked: Calibration, probe: Tolerances, budget: float) -> Calibration:
    """Find the fewest layers that must fall back to FP16 to keep the drop within the budget.

    Having no fallback is tried first, on all the images, since no image was used to choose it.
    Otherwise the search runs on the first part, and the other two confirm its result. If the second
    part refutes it, the search continues on the first two, and only the last part confirms.
    """
    opened, layers = open_with_layers(scorer.rewritten)
    order = fallback_order(ranked, Costs(opened, layers))
    int8 = {name: replace(ranked.choices[name], precision="int8") for name in order}
    choices = ranked.choices | int8  # stored choices already have a fallback
    _check_enough(scorer, range(3), budget)

    def falling_back(count: int) -> Calibration:
        return ranked.choosing(with_fp16_fallback(choices, order[:count]))

    def holds(count: int, seen: range, unseen: range) -> bool:
        calibration = falling_back(count)
        found, _, high = scorer.drop(calibration, seen)
        say(f"  {int8_share(calibration.choices, layers):.0%} in INT8: a drop of {found:.2f}")
        # A search favours lucky results, so there is a margin even where the interval is narrow.
        margin = max(scorer.expected_spread(high - found, seen, unseen), budget / 3)
        return max(found, 0) + margin <= budget and probe.detects_broken_engine(calibration)

    fastest = replace(falling_back(0), custom=True)
    if probe.detects_broken_engine(fastest) and scorer.drop(fastest, range(3))[2] <= budget:
        return confirm(scorer, fastest, budget)
    seen, unseen = range(1), range(1, 3)
    _check_enough(scorer, unseen, budget)
    count = fewest(len(order), lambda count: holds(count, seen, unseen))
    if count < len(order) and not holds(count, range(1, 2), unseen):
        seen, unseen = range(2), range(2, 3)
        count = fewest(len(order), lambda count: holds(count, seen, unseen), count + 1)
    if count == len(order):
        raise TokenrtError(
            f"MAX_DROP={budget} cannot be met in INT8: on {scorer.images_in(seen)} images, no "
            "choice of layers is safely within it. Raise it, give more DATA, or use fp16."
        )
    searched = [name for part in seen for name in scorer.fingerprints[part]]
    chosen = replace(falling_back(count), custom=True, searched=searched)
    return confirm(scorer, chosen, budget, unseen)


def confirm(
    scorer: Scorer, calibration: Calibration, budget: float, parts: range = range(3)
) -> Calibration:
    """Add the verdict if the drop's whole interval is within the budget, and raise otherwise."""
    _check_enough(scorer, parts, budget)
    found, low, high = scorer.drop(calibration, parts)
    result = (
        f"{found:.2f} points (95% interval {low:.2f} to {high:.2f}) "
        f"on {scorer.images_in(parts)} images that the search did not use"
    )
    if high <= budget + 1e-9:
        return replace(calibration, verdict=f"INT8 drops {result}, within MAX_DROP={budget}.")
    choices = "the edited choices" if calibration.edited else "the choices"
    if found > budget:
        raise TokenrtError(
            f"MAX_DROP={budget} cannot be met in INT8: with {choices}, the drop is {result}. "
            "Raise it, give more DATA, or use PRECISION=fp16."
        )
    raise TokenrtError(
        f"There are too few images to confirm MAX_DROP={budget}: with {choices}, the drop is "
        f"{result}. Give more DATA, or raise it."
    )


def _check_enough(scorer: Scorer, parts: range, budget: float) -> None:
    """Fail before the slow scoring if these parts are too small to confirm any result."""
    images = scorer.images_in(parts)
    if (least := scorer.least_spread(parts)) > budget:
        raise TokenrtError(
            f"There are too few images to confirm MAX_DROP={budget}: even if no answer changed, "
            f"{images} could not rule out a drop of {least:.2f}. Give more DATA, or raise it."
        )


def _parts(
    data: Dataset, size: Size, used: Collection[str]
) -> tuple[list[Dataset], list[list[str]]]:
    """Split the images not `used` into three parts, and give each part's fingerprints too.

    The parts are thirds until the first two reach MOST_PIXELS. After that only the last grows.
    """
    most, used = max(FEWEST_IMAGES, MOST_PIXELS // (size[0] * size[1])), set(used)
    fresh: dict[int, str] = {}
    for at in progress(np.random.default_rng(0).permutation(len(data)).tolist(), "reading"):
        if (name := fingerprint(data.read(at)[0])) not in used:
            fresh[at] = name
        if len(fresh) == MOST_PARTS * most:
            break
    if len(fresh) < FEWEST_IMAGES:
        raise TokenrtError(
            f"MAX_DROP needs at least {FEWEST_IMAGES} labelled images that calibration did not "
            f"use, and {data.folder} has {len(fresh)}."
        )
    picks, third = list(fresh), min(most, len(fresh) // 3)
    parts = [picks[:third], picks[third : 2 * third], picks[2 * third :]]
    return [data.subset(part) for part in parts], [[fresh[at] for at in part] for part in parts]
