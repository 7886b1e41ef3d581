"""Detects a reference model whose own answers are wrong, which makes any drop meaningless."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from tokenrt.data.classes import VOID
from tokenrt.preprocess import resize_mask

Pairs = Counter[tuple[int, int]]  # pixels or images, by their true class and their answer

MOSTLY = 0.7
FEWEST_OF_A_CLASS = 5  # pixels or images needed to judge what a class is mistaken for
LEAST_SKILL = 0.1  # the share of the way from guessing to being always right


def confusion_of(answer: np.ndarray, truth: np.ndarray) -> Pairs:
    if not truth.ndim:
        return Counter([(int(truth), int(answer))])
    labelled = truth != VOID
    codes = truth[labelled].astype(np.int32) << 8 | resize_mask(answer, truth.shape)[labelled]
    counts = np.bincount(codes)
    return Counter({divmod(int(code), 256): int(counts[code]) for code in np.flatnonzero(counts)})


def why_wrong(pairs: Pairs, labels: Sequence[str]) -> str | None:
    """The evidence and the likely cause; None if the answers are plausible."""
    answers: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for (truth, answer), count in pairs.items():
        answers[truth][answer] += count
    if not answers:
        return None
    if moved := _renumbered(answers):
        truth, answer = moved[0]
        cause = "The model's LABELS are probably in another order than its outputs"
        if len(steps := {answer - truth for truth, answer in moved}) == 1 and steps <= {-1, 1}:
            cause = "The data's classes or the model's LABELS are probably numbered one off"
        return f"it answers {labels[answer]!r} for most of what is {labels[truth]!r}. {cause}"
    recall = np.mean([own[truth] / own.total() for truth, own in answers.items()])
    chance = 1 / max(2, len({each for pair in pairs for each in pair}))
    if len(answers) > 1 and _recall_of_the_rest(answers) < LEAST_SKILL:
        return (
            "it finds almost nothing but the commonest class. Check the model's MEAN, STD and "
            "LABELS, and the data's classes with `tokenrt data`"
        )
    if recall >= chance + LEAST_SKILL * (1 - chance):
        return None
    return (
        f"it finds {recall:.0%} of each class on average, which is about what guessing gives. "
        "Check the model's MEAN, STD and LABELS, and the data's classes with `tokenrt data`"
    )


def _renumbered(answers: dict[int, Counter[int]]) -> list[tuple[int, int]]:
    """(truth, answer) pairs that suggest permuted labels: A is taken for B, and B for another.

    A weak model also loses classes, but to a common class that it does recognise.
    """
    mistaken_for, shares = {}, {}
    for truth, own in answers.items():
        ((answer, count),) = own.most_common(1)
        if answer != truth and 2 * count > own.total() and count >= FEWEST_OF_A_CLASS:
            mistaken_for[truth], shares[truth] = answer, count / own.total()
    times_answered = Counter(mistaken_for.values())
    moved = {truth: answer for truth, answer in mistaken_for.items() if times_answered[answer] == 1}
    return sorted(
        (truth, answer)
        for truth, answer in moved.items()
        if answer in moved
        and (moved[answer] == truth or min(shares[truth], shares[answer]) >= MOSTLY)
    )


def _recall_of_the_rest(answers: dict[int, Counter[int]]) -> float:
    """The mean over all classes but the commonest, which in a mask is usually the background."""
    rest = sorted(answers, key=lambda truth: answers[truth].total())[:-1]
    return float(np.mean([answers[truth][truth] / answers[truth].total() for truth in rest]))
