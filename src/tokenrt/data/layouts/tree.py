"""A data set's files, listed once, and what a reader makes of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokenrt.data.images import list_files, only_images
from tokenrt.errors import TokenrtError

Item = TypeVar("Item")

WHOLE = ""  # the split of a set that has none
SPLITS = {"train": "train(ing)?", "val": "val(id(ation|ate)?)?|eval(uation)?", "test": "test(ing)?"}
_BESIDE = r"(images?|imgs?|masks?|labels?|annot(ations?)?|seg|data|set|dir|split|[0-9]+|[ _.-])*"
_SPLIT_NAMES = {
    split: re.compile(f"{_BESIDE}({words}){_BESIDE}", re.IGNORECASE)
    for split, words in SPLITS.items()
}


@dataclass(frozen=True, slots=True)
class Example:
    path: Path
    truth: int | Callable[[], np.ndarray] | None  # a class, or what reads the mask
    split: str = WHOLE


@dataclass(frozen=True)
class Labelled:
    layout: str
    classes: list[str]
    examples: list[Example]
    named: bool = True  # False when the classes were named after their values
    problem: str = ""  # why its labels cannot be used, though its images can
    notes: list[str] = field(default_factory=list)


def split_named(name: str) -> str:
    """`Training`, `val2017` and `test_images` are splits."""
    return next((split for split, form in _SPLIT_NAMES.items() if form.fullmatch(name)), WHOLE)


def labelled_only_in(splits: Collection[str], examples: Iterable[Example]) -> list[Example]:
    """Drop the labels outside `splits`. A split with no shapes is unlabelled, not background."""
    return [each if each.split in splits else replace(each, truth=None) for each in examples]


def evenly(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: -(-len(items) // most) or 1]


class Tree:
    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, list_files(folder)
        self._depth, self._splits = len(folder.parts), dict[tuple[str, ...], str]()
        self._ending_with = cache(self._index_endings)
        self._by_folder = cache(self._index_folders)

    @cached_property
    def images(self) -> list[Path]:
        return only_images(self.files)

    def folders_of(self, path: Path) -> tuple[str, ...]:
        return path.parts[self._depth : -1]

    def split_of(self, path: Path) -> str:
        if (folders := self.folders_of(path)) not in self._splits:
            self._splits[folders] = next(filter(None, map(split_named, folders)), WHOLE)
        return self._splits[folders]

    def ending_in(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def above(self, folder: Path, names: Iterable[str]) -> Path | None:
        """The nearest file with one of these names, from `folder` up to the tree's parent."""
        inside = [each for each in (folder, *folder.parents) if each.is_relative_to(self.folder)]
        places = (each / n for each in (*inside, self.folder.resolve().parent) for n in names)
        return next(filter(Path.is_file, places), None)

    def image_named(self, name: str, source: Path, split: str = WHOLE) -> Path:
        """The image whose path shares the longest ending with `name`, which may be a foreign path.

        In a tie, prefer an image below the folder of `source`, and then one in `split`.
        """
        parts = tuple(re.split(r"[\\/]", name))
        endings = (parts[at:] for at in range(len(parts)))
        ending = next((x for x in endings if x in self._ending_with(len(x))), None)
        if ending is None:
            raise TokenrtError(f"{source} names {name}, which is not in {self.folder}.")
        found = self._ending_with(len(ending))[ending]
        if len(found) > 1:
            found = self._by_folder(ending).get(source.parent, found)
            found = [path for path in found if self.split_of(path) == split] or found
        if len(found) > 1:
            raise TokenrtError(f"{name} in {source} could be {found[0]} or {found[1]}.")
        return found[0]

    def _index_endings(self, length: int) -> dict[tuple[str, ...], list[Path]]:
        """The images, by the last parts of their paths."""
        index = defaultdict(list)
        for path in self.images:
            index[path.parts[-length:]].append(path)
        return index

    def _index_folders(self, ending: tuple[str, ...]) -> dict[Path, list[Path]]:
        """The images whose paths have this ending, indexed by every folder above them."""
        index = defaultdict(list)
        for path in self._ending_with(len(ending))[ending]:
            for folder in path.parents:
                index[folder].append(path)
        return index
