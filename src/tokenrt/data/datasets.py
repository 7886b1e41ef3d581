"""One split's labelled examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenrt.data.classes import VOID
from tokenrt.data.images import read_image
from tokenrt.data.layouts.tree import Example
from tokenrt.errors import TokenrtError
from tokenrt.labels import match_labels


@dataclass(frozen=True)
class Dataset:
    folder: Path
    classes: list[str]
    examples: list[Example]
    named: bool = True
    renumber: np.ndarray | None = None  # the files' classes -> `classes`, or -1
    split: str = ""

    def __len__(self) -> int:
        return len(self.examples)

    def truth(self, index: int) -> np.ndarray:
        given = self.examples[index].truth
        truth = given() if callable(given) else np.array(given)
        if self.renumber is None:
            return truth
        return np.asarray(self.renumber.astype(truth.dtype)[truth])  # as uint8, -1 is VOID

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A BGR image and its class or mask."""
        example = self.examples[index]
        image, truth = read_image(example.path), self.truth(index)
        if truth.ndim and truth.shape != image.shape[:2]:
            raise TokenrtError(
                f"{example.path} is {image.shape[1]}x{image.shape[0]}, "
                f"but its mask is {truth.shape[1]}x{truth.shape[0]}."
            )
        return image, truth

    def subset(self, indices: Sequence[int]) -> "Dataset":
        return replace(self, examples=[self.examples[index] for index in indices])

    def relabelled(self, labels: Sequence[str]) -> "Dataset":
        """The same examples, with classes numbered as a model's `labels` are."""
        names = self.classes
        if not self.named and not set(names) <= set(labels):
            # Grey masks with no classes.txt hold the model's own indices.
            by_index = {f"class {index}": label for index, label in enumerate(labels)}
            names = [by_index.get(name, name) for name in names]
        if isinstance(self.examples[0].truth, int):  # only the classes that this split has
            present = sorted({int(self.truth(at)) for at in range(len(self))})
        else:
            present = list(range(len(names)))
        matched = match_labels([names[at] for at in present], labels, self.folder)
        indices = dict(zip(present, matched, strict=True))
        return self.renumbered(labels, [indices.get(at, -1) for at in range(len(names))])

    def renumbered(self, classes: Sequence[str], indices: Sequence[int]) -> "Dataset":
        """A class that gets -1 is void in masks, and its images are left out of class folders."""
        table = np.array([*indices, *[-1] * (VOID + 1)])
        table = table if self.renumber is None else table[self.renumber]
        kept = [x for x in self.examples if not isinstance(x.truth, int) or table[x.truth] >= 0]
        return replace(self, classes=list(classes), examples=kept, renumber=table)
