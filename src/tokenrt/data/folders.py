"""A folder of data in any layout: its splits, its classes, and a description of both."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenrt.data.classes import VOID, read_class_map, without_void
from tokenrt.data.datasets import Dataset
from tokenrt.data.layouts import (
    cityscapes,
    class_folders,
    coco,
    labelme,
    mask_folders,
    roboflow,
    voc,
    yolo,
)
from tokenrt.data.layouts.tree import SPLITS, WHOLE, Example, Tree, evenly
from tokenrt.errors import ONE_COMMAND, TokenrtError
from tokenrt.types import Task
from tokenrt.utils.console import progress, say

MASK_LAYOUTS = (cityscapes, voc, roboflow, mask_folders, yolo, coco, labelme)
CLASS_MAP = "class_map.txt"
DESCRIBED_MASKS, DESCRIBED_CLASSES = 100, 40

_opened: dict[Path, "DataFolder"] = {}


def open_folder(folder: Path) -> "DataFolder":
    """Index a folder and print what it holds. One command indexes each folder only once."""
    opened = _opened if os.getenv(ONE_COMMAND) == str(os.getpid()) else {}
    if folder not in opened:
        opened[folder] = DataFolder(folder)
        say(opened[folder].describe(DESCRIBED_MASKS, DESCRIBED_CLASSES))
    return opened[folder]


class DataFolder:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise TokenrtError(f"There is no folder or video {folder}.")
        self.folder, tree = folder, Tree(folder)
        masked = next(filter(None, (each.read(tree) for each in MASK_LAYOUTS)), None)
        self.task: Task = "segmentation" if masked else "classification"
        self._found = found = masked or class_folders.read(tree)
        self.notes, self.splits = list(found.notes), dict[str, list[Example]]()
        seen: set[Path] = set()
        has_splits = any(each.split for each in found.examples)
        for split in SPLITS if has_splits else [WHOLE]:
            own = [each for each in found.examples if each.split == split and each.path not in seen]
            seen.update(each.path for each in own)
            if own:
                self.splits[split] = own
        if left := len(found.examples) - sum(map(len, self.splits.values())):
            self.notes.append(f"{left} images are in no split, or in a second one: left out there.")
        self._renamed = found.classes
        if found.classes and (class_map := tree.above(folder, [CLASS_MAP])):
            self._renamed = read_class_map(class_map, found.classes)
            self.notes.append(f"Classes are merged or dropped as {class_map} says.")

    def first(self, *splits: str) -> str | None:
        """The first of these splits that exists. A data set with no splits gives WHOLE."""
        return next((each for each in (*splits, WHOLE) if each in self.splits), None)

    def photos(self, split: str | None) -> list[Path]:
        return [each.path for each in self.splits.get(split or WHOLE, ())]

    def dataset(self, task: Task, split: str | None) -> Dataset | None:
        """None if that split has no labels for this task."""
        found, examples = self._found, self.splits.get(split or WHOLE, [])
        if task != self.task:
            return None
        if found.problem:
            raise TokenrtError(found.problem)
        if not examples or examples[0].truth is None:
            return None
        dataset = Dataset(self.folder, found.classes, examples, found.named, split=split or WHOLE)
        if self._renamed == found.classes:
            return dataset
        kept = list(dict.fromkeys(without_void(self._renamed)))
        indices = [kept.index(name) if name in kept else -1 for name in self._renamed]
        return replace(dataset.renumbered(kept, indices), named=True)

    def describe(self, most_masks: int | None = None, most_classes: int | None = None) -> str:
        counts = []
        for split, examples in self.splits.items():
            lacks_labels = self._found.classes and examples[0].truth is None
            count = f"{len(examples):,} {split or 'images'}"
            counts.append(f"{count} (no labels)" if lacks_labels else count)
        lines = [f"{self.folder}: {self._found.layout}; {', '.join(counts) or 'no images'}."]
        if self._found.problem:
            lines.append(self._found.problem)
        elif labelled := [d for split in self.splits if (d := self.dataset(self.task, split))]:
            lines.append(_shares(labelled, most_masks, most_classes))
        return "\n  ".join([*lines, *self.notes])


def _shares(datasets: Sequence[Dataset], most_masks: int | None, most_classes: int | None) -> str:
    classes, counts = datasets[0].classes, Counter[int]()
    places = [(dataset, at) for dataset in datasets for at in range(len(dataset))]
    is_masked = callable(datasets[0].examples[0].truth)
    picked = evenly(places, most_masks) if is_masked and most_masks else places
    for dataset, at in progress(picked, "counting"):
        found = np.bincount(dataset.truth(at).ravel())
        counts.update({int(each): int(found[each]) for each in np.flatnonzero(found)})
    named = list(enumerate(classes))
    if is_masked and VOID in counts:
        named.append((VOID, "void"))
    shares = [f"{name} {counts[at] / counts.total():.1%}" for at, name in named[:most_classes]]
    of = f"pixels in {len(picked):,} masks" if is_masked else "images"
    more = f", and {len(named) - len(shares)} more" if len(named) > len(shares) else ""
    return f"{len(classes)} classes, by share of {of}: {', '.join(shares)}{more}."
