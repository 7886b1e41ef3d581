"""COCO JSON, one file or one for each split. What no annotation covers is `background`."""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenrt.data.classes import VOID, ClassList
from tokenrt.data.layouts.shapes import blank_mask, fill, fill_box
from tokenrt.data.layouts.tree import Example, Labelled, Tree, labelled_only_in, split_named
from tokenrt.errors import TokenrtError
from tokenrt.utils.files import read_text

FAULTS = (ValueError, KeyError, TypeError, AttributeError, IndexError)


@dataclass(frozen=True)
class _Image:
    size: tuple[int, int]  # as stated, or zeros
    shapes: list[tuple[int, Any]] = field(default_factory=list)  # each with its class
    boxes: list[Any] = field(default_factory=list)  # of objects that have no shape


def read(tree: Tree) -> Labelled | None:
    sidecars = {path.with_suffix(".json") for path in tree.images}
    files = [path for path in tree.ending_in(".json") if path not in sidecars]
    files = [path for path in files if path.name.startswith("instances")] or files
    splits: dict[str, Path] = {}
    for file in (path for path in files if b'"annotations"' in path.read_bytes()):
        named = filter(None, map(split_named, re.split(r"[_.-]", file.stem)))
        if (other := splits.setdefault(tree.split_of(file) or next(named, ""), file)) != file:
            raise TokenrtError(f"{other} and {file} both hold annotations. Keep one there.")
    if not splits:
        return None
    classes, examples, labelled = ClassList(["background"]), list[Example](), set[str]()
    has_boxes = False
    for split, file in sorted(splits.items(), key=lambda each: each[0] != "train"):
        try:
            images = _read_images(tree, file, split, classes)
        except FAULTS as error:
            raise TokenrtError(f"{file} is not COCO JSON: {error!r}") from error
        for path, image in images.items():
            own_split = split or tree.split_of(path)
            examples.append(Example(path, partial(_draw, file, path, image), own_split))
            has_boxes |= bool(image.boxes)
            if image.shapes:
                labelled.add(own_split)
    problem = ""
    if has_boxes and not labelled:
        problem = f"{file} has boxes or keypoints without polygons, which give no mask."
    return Labelled("COCO", classes.names, labelled_only_in(labelled, examples), problem=problem)


def _read_images(tree: Tree, file: Path, split: str, classes: ClassList) -> dict[Path, _Image]:
    """A file that is listed twice has the annotations of both its ids."""
    coco = json.loads(read_text(file))
    images, paths = dict[Path, _Image](), dict[str, Path]()
    for entry in coco["images"]:
        path = tree.image_named(entry["file_name"], file, split)
        if (other := paths.setdefault(str(entry["id"]), path)) != path:
            raise TokenrtError(
                f"{file} gives the id {entry['id']} to both {other} and {path}, so their shapes "
                "cannot be told apart. If two exports were joined, renumber one."
            )
        size = int(entry.get("height") or 0), int(entry.get("width") or 0)
        images.setdefault(path, _Image(size))
    indices = _class_indices(coco, file, classes)
    # Large shapes first, so that small ones on top of them stay visible.
    for annotation in sorted(coco["annotations"], key=lambda each: -(each.get("area") or 0)):
        if (owner := paths.get(str(annotation["image_id"]))) is None:
            continue
        if shape := annotation.get("segmentation"):
            images[owner].shapes.append((indices[str(annotation["category_id"])], shape))
        elif annotation.get("bbox"):
            images[owner].boxes.append(annotation["bbox"])
    return images


def _class_indices(coco: Any, file: Path, classes: ClassList) -> dict[str, int]:
    """Roboflow lists the project as a parent category, with no annotations. Skip it."""
    used = {str(annotation.get("category_id")) for annotation in coco["annotations"]}
    categories = sorted(coco["categories"], key=lambda each: int(each["id"]))
    indices: dict[str, int] = {}
    for each in categories:
        parents = (other.get("supercategory") for other in categories if other is not each)
        is_parent = any(parent == each["name"] for parent in parents)
        if str(each["id"]) in used or not is_parent:
            index = classes.index(each["name"])
            if indices.setdefault(str(each["id"]), index) != index:
                raise TokenrtError(f"{file} gives the id {each['id']} to two categories.")
    return indices


def _draw(file: Path, image: Path, annotated: _Image) -> np.ndarray:
    size = annotated.size
    if (mask := blank_mask(image)).shape != size and all(size):
        raise TokenrtError(
            f"{image} is {mask.shape[1]}x{len(mask)}; {file} says {size[1]}x{size[0]}."
        )
    try:
        # Somewhere in such a box is an object, so none of it can be scored as background.
        for left, top, width, height in annotated.boxes:
            fill_box(mask, np.array([[left, top], [left + width, top + height]], float), VOID)
        for index, shape in annotated.shapes:
            if isinstance(shape, dict):
                mask[_decode_rle(shape, mask.shape)] = index
            else:
                for polygon in shape if isinstance(shape[0], list) else [shape]:
                    fill(mask, np.reshape(polygon, (-1, 2)).astype(float), index)
    except FAULTS as error:
        raise TokenrtError(f"{file} has a bad shape for {image.name}: {error}") from error
    return mask


def _decode_rle(shape: dict[str, Any], size: tuple[int, ...]) -> np.ndarray:
    if tuple(shape.get("size", size)) != size:
        raise ValueError(f"its run lengths are for {shape['size']}")
    if isinstance(runs := shape["counts"], list):  # alternating, down the columns
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size, order="F")
    from pycocotools.mask import decode

    return np.asarray(decode({"size": list(size), "counts": runs}) > 0)
