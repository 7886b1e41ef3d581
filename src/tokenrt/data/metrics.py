"""Top-1 and mIoU from per-image counts, and paired intervals on their differences."""

import numpy as np

from tokenrt.data.classes import VOID
from tokenrt.preprocess import resize_mask
from tokenrt.result import Result

NO_CLASS = -1  # the answer of logits that are not finite
FEWEST_IMAGES = 10  # a bootstrap of fewer is unreliable, and that of one image has no width


def overlap_counts(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes): each class's right pixels, its union and its true pixels. Void is left out."""
    labelled = truth != VOID
    predicted, truth = predicted[labelled], truth[labelled]
    right = np.bincount(truth[predicted == truth], minlength=classes)
    true = np.bincount(truth, minlength=classes)
    return np.stack([right, true + np.bincount(predicted, minlength=classes) - right, true])


def answer_of(result: Result) -> np.ndarray:
    """The result's class map or class. Logits that are not finite give NO_CLASS."""
    if result.is_mask:
        return result.output
    return np.array(result.index if np.isfinite(result.logits).all() else NO_CLASS)


def count(answer: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """`overlap_counts` for a class map. A classifier counts as one class, whose IoU is top-1."""
    if not truth.ndim:
        return np.array([[agreement(answer, truth)], [1], [1]], int)
    return overlap_counts(resize_mask(answer.astype(np.uint8), truth.shape), truth, classes)


def agreement(answer: np.ndarray, other: np.ndarray) -> float:
    if not other.ndim:
        return float(answer == other != NO_CLASS)
    return float(np.mean(resize_mask(answer, other.shape) == other))


def class_iou(total: np.ndarray) -> np.ndarray:
    """Points of IoU from summed counts, (..., 3, classes). NaN for a class that is never true."""
    right, union, true = np.moveaxis(total, -2, 0)
    return np.where(true > 0, 100 * right / np.maximum(union, 1), np.nan)


def score(counts: np.ndarray) -> float:
    """Points of top-1 or mIoU, from (images, 3, classes)."""
    return float(np.nanmean(class_iou(counts.sum(0))))


def paired_drop(
    reference: np.ndarray, other: np.ndarray, is_classifier: bool
) -> tuple[float, float, float]:
    """The drop in score and its 95% interval, by a seeded bootstrap over the same images."""
    images = len(reference)
    random = np.random.default_rng(0)
    both = np.stack([reference, other], 1).astype(np.float64)  # (images, 2, 3, classes)
    drops = []
    for _ in range(1000):
        total = np.tensordot(random.exponential(size=images), both, 1)
        scores = np.nanmean(class_iou(total * 1e6), -1)  # scaled, as weights may be under 1
        drops.append(scores[0] - scores[1])
    low, high = np.percentile(drops, [2.5, 97.5])
    drop = score(reference) - score(other)
    if is_classifier:
        # Resampling cannot show flips that were never seen: the rule of three bounds them.
        low, high = min(low, drop - 300 / images), max(high, drop + 300 / images)
    elif images < FEWEST_IMAGES:
        low, high = -100, 100
    return drop, float(max(low, -100)), float(min(high, 100))
