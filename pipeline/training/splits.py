"""A folder as a training set and a validation set."""

from itertools import groupby
from pathlib import Path

import numpy as np

from tokenrt.data.datasets import Dataset, find_split, open_dataset
from tokenrt.errors import TokenrtError
from tokenrt.preprocess import Task

LAYOUTS = {
    "classification": "one folder of images for each class",
    "segmentation": "images/ and masks/, or images with a COCO .json",
}


def open_splits(folder: Path, task: Task) -> tuple[Dataset, Dataset]:
    training = _labelled(find_split(folder, "train") or folder, task)
    if len(training.classes) < 2:
        raise TokenrtError(f"{training.folder} has one class; training needs at least two.")
    if find_split(folder, "train") and (validation := find_split(folder, "val")):
        return training, _labelled(validation, task).relabelled(training.classes)
    return hold_out(training)


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Set aside a tenth of each folder in two runs: neighbouring files are often near copies."""
    held: set[int] = set()
    for _, group in groupby(range(len(dataset)), lambda at: dataset.examples[at].path.parent):
        indices = list(group)
        if len(indices) >= 20:
            runs = np.array_split(indices, 20)
            held.update(runs[9].tolist(), runs[19].tolist())
        elif len(indices) >= 4:
            held.add(indices[-1])
    if not held:
        raise TokenrtError(f"{dataset.folder} has too few images; a folder needs at least 4.")
    kept = [index for index in range(len(dataset)) if index not in held]
    return dataset.subset(kept), dataset.subset(sorted(held))


def _labelled(folder: Path, task: Task) -> Dataset:
    dataset = open_dataset(folder, task)
    if dataset is None:
        raise TokenrtError(f"{folder} has no labels. For {task} it must hold {LAYOUTS[task]}.")
    return dataset
