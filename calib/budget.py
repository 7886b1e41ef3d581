"""Finds the cheapest FP16 fallback that keeps a task's score within a budget."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle import Precision
from tokenrt.calib.cost import Costs
from tokenrt.calib.layers import open_with_layers
from tokenrt.calib.lower import lower
from tokenrt.calib.policy import by_harm, fewest, int8_share, with_fp16_fallback
from tokenrt.calib.record import Calibration
from tokenrt.console import progress, say
from tokenrt.data import metrics
from tokenrt.data.datasets import Dataset
from tokenrt.data.images import fingerprint
from tokenrt.data.labels import first_indices
from tokenrt.errors import TokenrtError
from tokenrt.parallel import in_parallel
from tokenrt.preprocess import Resize, Size, Task, preprocess

FEWEST_IMAGES = 12
MOST_PIXELS = 55_000_000  # in each of the three parts: 1,096 images of 224x224


def search(
    rewritten: bytes,
    ranked: Calibration,
    data: Dataset,
    task: Task,
    resize: Resize,
    size: Size,
    budget: float,
) -> Calibration:
    """Searches on a third of `data`, and confirms on the rest.

    If the second third refutes the choice, the search goes on with it, and the last third alone
    confirms. So the verdict never rests on images that the search has seen.
    """
    opened, layers = open_with_layers(rewritten)
    order = by_harm(ranked, Costs(opened, layers))
    int8 = {name: replace(ranked.choices[name], precision="int8") for name in order}
    ranked = ranked.choosing(ranked.choices | int8)  # stored choices already have a fallback
    parts = _parts(data, size, ranked.images)
    scored: dict[tuple[int | None, int], np.ndarray] = {}

    def counts(count: int | None, part: int) -> np.ndarray:
        """With this many layers in FP16; None is FP32."""
        if (count, part) not in scored:
            precision: Precision = "fp32" if count is None else "int8"
            choice = ranked.choosing(with_fp16_fallback(ranked.choices, order[:count]))
            backend = CpuBackend(lower(rewritten, precision, choice).model, exact_fp16=True)
            scored[count, part] = _counts(backend, parts[part], task, resize, size)
        return scored[count, part]

    def drop(count: int, on: range) -> tuple[float, float, float]:
        fp32, int8 = (np.concatenate([counts(each, part) for part in on]) for each in (None, count))
        return metrics.paired_drop(fp32, int8, task == "classification")

    def holds(count: int, on: range) -> bool:
        found = drop(count, on)[0]
        share = int8_share(with_fp16_fallback(ranked.choices, order[:count]), layers)
        say(f"  {share:.0%} in INT8: a drop of {found:.2f}")
        return found <= budget * 2 / 3  # a margin, since the search favours lucky results

    count, unseen = fewest(len(order), lambda count: holds(count, range(1))), range(1, 3)
    if drop(count, range(1, 2))[0] > budget:
        least = min(count + 1, len(order))
        count, unseen = fewest(len(order), lambda n: holds(n, range(2)), least), range(2, 3)
    found, low, high = drop(count, unseen)
    images = sum(len(parts[part]) for part in unseen)
    result = (
        f"{found:.2f} points (95% interval {low:.2f} to {high:.2f}) "
        f"on {images} images that the search did not use"
    )
    if found > budget or count == len(order):
        advice = (
            "Raise it, or use PRECISION=fp16."
            if count == len(order) or low > budget
            else "More DATA would steady the search."
        )
        state = "with no layer left in INT8, " if count == len(order) else ""
        raise TokenrtError(
            f"MAX_DROP={budget} cannot be met in INT8: {state}the drop is {result}. {advice}"
        )
    verdict = f"INT8 drops {result}, within MAX_DROP={budget}."
    if high > budget:
        verdict += " They are too few to rule out a larger drop."
    return replace(
        ranked,
        choices=with_fp16_fallback(ranked.choices, order[:count]),
        custom=True,
        verdict=verdict,
    )


def _parts(data: Dataset, size: Size, calibrated: Collection[str]) -> list[Dataset]:
    most, seen = 3 * max(FEWEST_IMAGES, MOST_PIXELS // (size[0] * size[1])), set(calibrated)
    picks = np.random.default_rng(0).permutation(len(data))[: most + len(seen)]
    fresh = [at for at in progress(picks, "reading") if fingerprint(data.read(at)[0]) not in seen]
    if len(fresh) < FEWEST_IMAGES:
        raise TokenrtError(
            f"MAX_DROP needs at least {FEWEST_IMAGES} labelled images that calibration did not "
            f"use, and {data.folder} has {len(fresh)}."
        )
    return [data.subset(fresh[part:most:3]) for part in range(3)]


def _counts(
    backend: CpuBackend, data: Dataset, task: Task, resize: Resize, size: Size
) -> np.ndarray:
    name = "logits" if task == "classification" else "mask"
    firsts = np.array([*first_indices(data.classes), metrics.NO_CLASS])

    def count(index: int) -> np.ndarray:
        image, truth = data.read(index)
        output = backend.run(preprocess(image, resize, size)[None], [name])[name][0]
        answer = firsts[output if name == "mask" else metrics.class_of(output)]
        return metrics.count(np.asarray(answer), truth, len(data.classes))

    return np.stack(list(progress(in_parallel(count, range(len(data))), "scoring", len(data))))
