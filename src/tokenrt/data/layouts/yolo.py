"""YOLO segmentation: `data.yaml`, and a text file of polygons for each image."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tokenrt.data.class_files import listed_in, read_settings
from tokenrt.data.classes import ClassList
from tokenrt.data.layouts.shapes import blank_mask, fill
from tokenrt.data.layouts.tree import WHOLE, Example, Labelled, Tree, labelled_only_in, split_named
from tokenrt.errors import TokenrtError
from tokenrt.utils.files import read_text


def read(tree: Tree) -> Labelled | None:
    if not any("labels" in tree.folders_of(path) for path in tree.ending_in(".txt")):
        return None
    own = [path for path in tree.ending_in(".yaml", ".yml") if "names" in read_text(path)]
    file = tree.above(tree.folder, ["data.yaml"]) if len(own) != 1 else own[0]
    if not file:
        problem = f"{tree.folder} has YOLO's labels, but no data.yaml to name their classes."
        images = [Example(path, None, tree.split_of(path)) for path in tree.images]
        return Labelled("YOLO", [], images, problem=problem)
    settings, classes = read_settings(file), ClassList(["background"])
    indices = {str(each.number): classes.index(each.name) for each in listed_in(settings, file)}
    listed = list(_listed(tree, file, settings)) if file in own else []
    examples, label_files = [], defaultdict(list)
    for path, split in listed or ((path, tree.split_of(path)) for path in tree.images):
        before, _, after = str(path.absolute()).rpartition("/images/")
        labels = Path(before, "labels", after).with_suffix(".txt")
        examples.append(Example(path, partial(_draw, labels, path, indices), split))
        label_files[split].append(labels)
    # The first files that hold anything show whether a split has labels, and of what kind.
    rows = {
        split: [row for each in islice(filter(None, map(_rows, files)), 200) for row in each]
        for split, files in label_files.items()
    }
    labelled = {split for split in rows if any(len(row) > 5 for row in rows[split])}
    problem = ""
    if "kpt_shape" in settings:
        problem = f"The labels of {file} are keypoints, which give no mask."
    elif any(rows.values()) and not labelled:
        problem = f"The labels of {file} hold no polygons; boxes give no mask."
    return Labelled("YOLO", classes.names, labelled_only_in(labelled, examples), problem=problem)


def _listed(tree: Tree, file: Path, settings: Mapping[str, Any]) -> Iterator[tuple[Path, str]]:
    for key, entries in settings.items():
        if (split := split_named(key)) == WHOLE:
            continue
        for entry in filter(None, [entries] if isinstance(entries, str) else entries):
            # Roboflow writes ../train/images, and others their own machine's whole path.
            parts = [part for part in Path(entry.replace("\\", "/")).parts if part not in "/.."]
            tails = (file.parent.joinpath(*parts[at:]) for at in range(len(parts)))
            place = next((each for each in tails if os.path.lexists(each)), None)
            if place is None:  # the folder was renamed, or Roboflow lists a split that is absent
                yield from ((path, split) for path in tree.images if tree.split_of(path) == split)
            elif place.is_file():
                names = filter(None, map(str.strip, read_text(place).splitlines()))
                yield from ((tree.image_named(name, place, split), split) for name in names)
            else:
                yield from ((path, split) for path in tree.images if path.is_relative_to(place))


def _rows(labels: Path) -> list[list[str]]:
    """An image with no file has no objects."""
    lines = read_text(labels).splitlines() if labels.is_file() else []
    return list(filter(None, map(str.split, lines)))


def _draw(labels: Path, image: Path, indices: Mapping[str, int]) -> np.ndarray:
    mask, shapes = blank_mask(image), []
    for number, *numbers in _rows(labels):
        try:
            points = np.array(numbers, np.float32).reshape(-1, 2)
            if len(points) < 3 or not (np.abs(points - 0.5) < 1).all():
                raise ValueError
            pixels = points * np.array(mask.shape[::-1], np.float32)
            shapes.append((pixels, indices[str(int(float(number)))]))
        except (ValueError, KeyError):
            raise TokenrtError(
                f"{labels} has a line that is not a listed class and a polygon in 0 to 1."
            ) from None
    for points, index in sorted(shapes, key=lambda shape: -cv2.contourArea(shape[0])):
        fill(mask, points, index)
    return mask
