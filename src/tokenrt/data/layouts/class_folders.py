"""A folder of images for each class; or images with no labels, once masks are ruled out."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from tokenrt.data.images import open_upright, read_image
from tokenrt.data.layouts.tree import WHOLE, Example, Labelled, Tree, evenly, split_named
from tokenrt.errors import TokenrtError
from tokenrt.labels import plain

UNLABELLED = "images with no labels"
MASK_WORDS = re.compile(r"(?i)mask|annot|label|truth|(?<![a-z])(gt|seg)|_L$")


def read(tree: Tree) -> Labelled:
    if mask := _named_as_mask(tree) or _paired_as_mask(tree):
        raise TokenrtError(
            f"{mask} looks like a mask, in an unknown layout. Put images in images/, and their "
            "masks in masks/ under the same names. For images alone, give their own folder."
        )
    found = _splits_and_classes(set(map(tree.folders_of, tree.images)))
    has_splits = any(split for split, _ in found.values())
    held = defaultdict(set)  # split -> the names of its class folders
    for split, name in found.values():
        held[split].add(name)
    labelled = {s for s, names in held.items() if names - {"", "images"} and (s or not has_splits)}
    spellings: dict[str, str] = {}  # `Cat` in one split and `cat` in another are one class
    for name in sorted({name for split in labelled for name in held[split]}):
        spellings.setdefault(plain(name), name)
    index = {key: at for at, key in enumerate(spellings)}
    examples, problem = [], ""
    for path in tree.images:
        split, name = found[tree.folders_of(path)]
        examples.append(Example(path, index[plain(name)] if split in labelled else None, split))
        if split in labelled and not name:
            problem = problem or f"{path} is in no class folder. Move it into one, or out."
    layout = "a folder for each class" if labelled else UNLABELLED
    return Labelled(layout, list(spellings.values()), examples, problem=problem)


def _splits_and_classes(places: set[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str, str]]:
    """The (split, class name) of each folder of images. Either may be empty."""
    tops = {each[0] for each in places if each}
    # Beside `bus/` and `car/`, a `train/` that holds images is the vehicle.
    is_vehicle = len(tops) > 1 and [name.lower() for name in tops if split_named(name)] == ["train"]
    is_vehicle &= all(len(each) == 1 for each in places)
    found = {}
    for folders in places:
        at = next((at for at, name in enumerate(folders) if split_named(name)), None)
        if at is None or is_vehicle:
            found[folders] = WHOLE, "".join(folders[:1])
            continue
        split_path, below = folders[: at + 1], folders[at + 1 :]
        children = {each[at + 1 : at + 2] for each in places if each[: at + 1] == split_path}
        if children == {(folders[at],)}:  # train/train/cat
            below = below[1:]
        found[folders] = split_named(folders[at]), "".join((below or folders[:at])[:1])
    return found


def _is_flat(path: Path) -> bool:
    """Whether an image looks like a mask: it has few values, or long runs of one colour."""
    try:
        image = read_image(path)
    except TokenrtError:  # small 16-bit values are ids or depths; other errors are raised later
        return _has_wide_integers(path)
    return bool(len(np.unique(image)) <= 16 or (image[:, 1:] == image[:, :-1]).all(2).mean() > 0.8)


def _has_wide_integers(path: Path) -> bool:
    with suppress(TokenrtError), open_upright(path) as image:
        return image.mode.startswith("I")
    return False


def _lossless(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() not in (".jpg", ".jpeg")]


def _named_as_mask(tree: Tree) -> Path | None:
    """A file that is named like a mask and looks like one: `with_mask/` may hold photographs."""
    named = [
        path
        for path in _lossless(tree.images)
        if any(map(MASK_WORDS.search, (*tree.folders_of(path), path.stem)))
    ]
    flat = list(filter(_is_flat, sample := evenly(named, 9)))
    return flat[0] if 2 * len(flat) > len(sample) else None


def _paired_as_mask(tree: Tree) -> Path | None:
    """A file from a folder, of any name, whose flat images match photographs in name and size."""
    folders, namesakes = defaultdict(list), defaultdict(list)
    for path in tree.images:
        folders[path.parent].append(path)
        namesakes[path.stem].append(path)
    is_flat = cache(_is_flat)

    def has_photograph(path: Path) -> bool:
        others = [each for each in evenly(namesakes[path.stem], 9) if each != path]
        if not (others and is_flat(path)):
            return False
        return any(not is_flat(each) and _size(each) == _size(path) for each in others)

    for paths in folders.values():
        sample = evenly(_lossless(paths), 9)
        if sample and all(map(has_photograph, sample)):
            return sample[0]
    return None


def _size(path: Path) -> tuple[int, int]:
    with open_upright(path) as image:
        return image.size
