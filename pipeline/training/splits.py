"""A folder as a training set and a validation set."""

from itertools import groupby
from pathlib import Path

import numpy as np

from tokenrt.data.datasets import Dataset
from tokenrt.data.folders import open_folder
from tokenrt.errors import TokenrtError
from tokenrt.types import Task

LAYOUTS = {
    "classification": "one folder of images for each class",
    "segmentation": "masks or polygons, in a layout that `tokenrt data` reads",
}


def open_splits(folder: Path, task: Task) -> tuple[Dataset, Dataset]:
    data = open_folder(folder)
    if data.splits and data.first("train") is None:
        raise TokenrtError(
            f"{folder} has no train split. To train on another, give its own folder."
        )
    if not (training := data.dataset(task, data.first("train"))):
        raise TokenrtError(f"{folder} has no labels. For {task} it must hold {LAYOUTS[task]}.")
    if task == "classification":  # a class that only another split has cannot be learnt
        present = sorted({int(training.truth(at)) for at in range(len(training))})
        training = training.relabelled([training.classes[at] for at in present])
    if len(training.classes) < 2:
        raise TokenrtError(f"{folder} has one class; training needs at least two.")
    if validation := data.dataset(task, "val"):
        return training, validation.relabelled(training.classes)
    return hold_out(training)


def hold_out(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Hold out a tenth of each folder, in two blocks: neighbouring files are often near copies."""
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
