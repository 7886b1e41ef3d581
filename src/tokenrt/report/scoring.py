"""Runs each image through every bundle, and accumulates the counts that a report needs."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from tokenrt.data import metrics
from tokenrt.data.confusion import Pairs, confusion_of
from tokenrt.data.images import fingerprint
from tokenrt.data.metrics import answer_of
from tokenrt.errors import TokenrtError
from tokenrt.preprocess import Fit, preprocess, resize
from tokenrt.report.examples import ReadExample
from tokenrt.report.running import Runner
from tokenrt.result import Result
from tokenrt.types import Size
from tokenrt.utils.parallel import in_parallel

BATCHES = (8, 32)  # the fewest and the most images at a time
THUMBNAIL = 320

Prepared = dict[tuple[Fit, Size], np.ndarray]  # an image, as each kind of input


@dataclass(frozen=True)
class ScoredImage:
    """One image. Each list or first axis has an entry for each bundle."""

    name: str
    fingerprint: str
    thumbnail: np.ndarray
    truth: np.ndarray | None
    results: Sequence[Result] = ()
    counts: np.ndarray | None = None  # (bundles, 3, classes), against `truth` or else the reference
    agreement: Sequence[float] = ()
    confusion: Pairs | None = None  # the reference's, against `truth`

    @property
    def expected(self) -> np.ndarray:
        """The label or mask; without one, the reference's answer."""
        return answer_of(self.results[0]) if self.truth is None else self.truth


def score_images(
    items: Iterable[tuple[str, ReadExample]], runners: Sequence[Runner]
) -> Iterator[ScoredImage]:
    """Load and score the images in parallel. Each thread runs one batch through every bundle."""
    kinds = [(each.model.manifest.fit, each.model.manifest.size) for each in runners]
    length = int(np.clip(max(each.batch for each in runners), *BATCHES))

    def answer(batch: list[tuple[ScoredImage, Prepared]]) -> list[ScoredImage]:
        results = []
        for runner, kind in zip(runners, kinds, strict=True):
            outputs = runner.run(np.stack([prepared[kind] for _, prepared in batch]))
            sizes = (seen.thumbnail.shape[:2] for seen, _ in batch)
            results.append(list(map(runner.model.result, outputs, sizes)))
        return [
            _count(replace(seen, results=own))
            for (seen, _), *own in zip(batch, *results, strict=True)
        ]

    loaded = in_parallel(lambda item: _load(*item, set(kinds)), items)
    batches = iter(lambda: list(islice(loaded, length)), [])
    return chain.from_iterable(in_parallel(answer, batches))


def _load(
    name: str, read: ReadExample, kinds: set[tuple[Fit, Size]]
) -> tuple[ScoredImage, Prepared]:
    image, truth = read()
    height, width = (max(1, side * THUMBNAIL // max(image.shape[:2])) for side in image.shape[:2])
    seen = ScoredImage(name, fingerprint(image), resize(image, (height, width)), truth)
    return seen, {kind: preprocess(image, *kind) for kind in kinds}


def _count(seen: ScoredImage) -> ScoredImage:
    answers, classes = list(map(answer_of, seen.results)), len(seen.results[0].labels)
    if answers[0].ndim == 0 and answers[0] == metrics.NO_CLASS and len(answers) > 1:
        raise TokenrtError(
            f"The reference's logits are not finite on {seen.name}. Use an fp32 bundle."
        )
    counts = np.stack([metrics.count(each, seen.expected, classes) for each in answers])
    agreement = [metrics.agreement(each, answers[0]) for each in answers]
    confusion = None if seen.truth is None else confusion_of(answers[0], seen.truth)
    return replace(seen, counts=counts.astype(np.int32), agreement=agreement, confusion=confusion)


def fresh_runs(
    images: Iterator[ScoredImage], run_length: int, calibrated: Collection[str], left_out: list[str]
) -> Iterator[list[ScoredImage]]:
    """Group the images into runs. A run with a calibration image goes to `left_out` instead."""
    while run := list(islice(images, run_length)):
        if any(seen.fingerprint in calibrated for seen in run):
            left_out += [seen.name for seen in run]
        else:
            yield run


class Tally:
    """What a report keeps of all images: a few counts of each, for the intervals."""

    def __init__(self, bundles: int, classes: int) -> None:
        self.counts: list[np.ndarray] = []
        self.agreement: list[Sequence[float]] = []
        self.runs: list[tuple[np.ndarray, int]] = []  # each one's summed agreement, and its length
        self.confusion: Pairs = Counter()
        self.is_labelled, self.top5 = False, np.zeros(bundles)
        self.by_class = np.zeros((bundles, 3, classes), np.int64)
        self.class_images = np.zeros(classes, np.int64)

    def add(self, run: Sequence[ScoredImage]) -> None:
        self.runs.append((np.sum([seen.agreement for seen in run], 0), len(run)))
        for seen in run:
            self._add(seen)

    def _add(self, seen: ScoredImage) -> None:
        assert seen.counts is not None
        self.is_labelled = seen.truth is not None
        if self.is_labelled:
            self.counts.append(seen.counts)
            self.confusion.update(seen.confusion)
        self.agreement.append(seen.agreement)
        if seen.results[0].is_mask:
            self.by_class += seen.counts
            self.class_images += seen.counts[0, 2] > 0
        elif (label := int(seen.expected)) != metrics.NO_CLASS:
            self.by_class[:, :, label] += seen.counts[..., 0]
            self.class_images[label] += 1
            self.top5 += [
                np.isfinite(each.logits).all() and label in each.ranking[:5]
                for each in seen.results
            ]
