"""What the layouts with a mask file for each image share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from tokenrt.data.class_files import ListedClass, names_by_number, read_classes
from tokenrt.data.classes import VOID, VOID_NAMES, ClassList
from tokenrt.data.layouts.tree import Example, Labelled, Tree, evenly, labelled_only_in
from tokenrt.data.masks import COLOUR, find_key, read_drawing
from tokenrt.errors import TokenrtError
from tokenrt.labels import plain

ADE20K_CLASSES = "objectInfo150.txt"  # it counts from 1, and 0 is void
CLASS_FILES = (
    *("classes.txt", "labelmap.txt", "_classes.csv", "class_names.txt", "class_dict.csv"),
    *("label_colors.txt", "dataset_meta.json", ADE20K_CLASSES),
)
SAMPLE = 200  # masks surveyed if the classes are listed; the rest are checked when they are read
VOID_SAMPLE = 25  # if this many of a split's masks are all void, the split has no labels

Pair = tuple[Path, Path | None, str]  # an image, its mask and its split


def with_masks(
    tree: Tree, layout: str, pairs: Sequence[Pair], usual: Mapping[int, str] | None = None
) -> Labelled:
    """`usual` is the layout's own convention, for a set with no file of classes."""
    splits_with_masks = {split for _, mask, split in pairs if mask}
    by_file: dict[Path | None, list[Path]] = defaultdict(list)
    class_file = cache(partial(tree.above, names=CLASS_FILES))
    for image, mask, split in pairs:
        if mask:
            by_file[class_file(mask.parent)].append(mask)
        elif split in splits_with_masks:
            raise TokenrtError(f"{image} has no mask of the same name, as the others have.")
    if not by_file:
        raise TokenrtError(f"{tree.folder} looks like {layout}, but no image has a mask.")
    classes, keys = ClassList(), {}
    for file, masks in by_file.items():
        listed = _names_by_value(file, masks) if file else usual or {}
        keys[file] = find_key(evenly(masks, SAMPLE) if listed else masks, listed, file, classes)
    examples = [
        Example(image, partial(keys[class_file(mask.parent)].decode, mask) if mask else None, split)
        for image, mask, split in pairs
    ]
    examples = labelled_only_in(_splits_with_labels(examples), examples)
    return Labelled(layout, classes.names, examples, named=bool(usual) or None not in by_file)


def _names_by_value(file: Path, masks: Sequence[Path]) -> dict[int, str]:
    """Class names, keyed by the value that the masks hold: a number, or COLOUR + 0xRRGGBB."""
    listed = read_classes(file)
    if file.name == ADE20K_CLASSES:
        return {0: "void"} | names_by_number(listed)
    # Cityscapes' `labelIds` hold numbers, whatever colours their file of classes also gives.
    is_numbered = listed[0].number is not None and read_drawing(masks[0]).is_plain_grey
    if not listed[0].colour or is_numbered or masks[0].stem.endswith("Ids"):
        _check_counts_from_zero(file, listed, masks)
        return names_by_number(listed)
    names = {COLOUR + int.from_bytes(_colour_bytes(x, file), "big"): x.name for x in listed}
    if len(names) < len(listed):
        raise TokenrtError(f"{file} gives two classes the same colour.")
    return names


def _colour_bytes(listed: ListedClass, file: Path) -> bytes:
    if not listed.colour or max(listed.colour) > 255:
        raise TokenrtError(f"{file} gives {listed.name} {listed.colour}; R G B are each 0 to 255.")
    return bytes(listed.colour)


def _check_counts_from_zero(file: Path, listed: list[ListedClass], masks: Sequence[Path]) -> None:
    """Refuse an unnumbered file if no mask holds 0, since its classes may count from 0 or 1."""
    first = listed[0]
    if first.number is not None or first.colour or plain(first.name) in {*VOID_NAMES, "background"}:
        return
    for drawing in map(read_drawing, masks):
        if drawing.indices is None or 0 in drawing.indices:
            return
    raise TokenrtError(
        f"No mask holds 0, so the classes in {file} may count from 0 or from 1. "
        f"Begin each of its lines with its number, as `1 {first.name}`."
    )


def _splits_with_labels(examples: Sequence[Example]) -> set[str]:
    """Benchmarks keep their test labels secret, behind masks that are all void or all 0."""
    masks = defaultdict(list)
    for example in examples:
        if callable(example.truth):
            masks[example.split].append(example.truth)
    return {
        split
        for split, reads in masks.items()
        if any((read() != VOID).any() for read in evenly(reads, VOID_SAMPLE)) and _are_varied(reads)
    }


def _are_varied(reads: Sequence[Callable[[], np.ndarray]]) -> bool:
    """Whether the masks hold two classes between them."""
    seen: set[int] = set()
    for read in reads:
        seen.update(np.flatnonzero(np.bincount(read().ravel())[:VOID]).tolist())
        if len(seen) > 1:
            return True
    return False
