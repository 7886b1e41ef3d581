"""LabelMe: a JSON file of shapes beside each image. Pixels in no shape are `background`."""

import base64
import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from tokenrt.data.classes import ClassList
from tokenrt.data.layouts.shapes import blank_mask, fill, fill_box
from tokenrt.data.layouts.tree import Example, Labelled, Tree, labelled_only_in
from tokenrt.errors import TokenrtError
from tokenrt.utils.files import read_text

LINE_WIDTH = 10  # as LabelMe draws lines
KEYPOINTS = ("point", "points")


def read(tree: Tree) -> Labelled | None:
    files = tree.ending_in(".json")
    if not any(b'"imagePath"' in path.read_bytes() for path in files[:20]):
        return None
    classes, examples = ClassList(["background"]), list[Example]()
    names, kinds, labelled = set[str](), set[str](), set[str]()
    for file in files:
        if "shapes" in (drawing := _load(file)):
            split = tree.split_of(file)
            kinds.update(map(_kind, drawing["shapes"]))
            if areas := _areas(drawing):
                names.update(str(shape.get("label")) for shape in areas)
                labelled.add(split)
            image = tree.image_named(drawing.get("imagePath", ""), file, split)
            examples.append(Example(image, partial(_draw, file, image, classes), split))
    for name in sorted(names):
        classes.index(name)
    drawn = {each.path for each in examples}
    others = [Example(path, None, tree.split_of(path)) for path in tree.images if path not in drawn]
    examples += [each for each in others if each.split not in labelled]
    notes, problem = [], ""
    if left := sum(each.split in labelled for each in others):
        notes.append(f"{left} images have no JSON file, and are left out.")
    if kinds and kinds <= {"rectangle", *KEYPOINTS}:
        problem = f"The files in {tree.folder} hold only boxes or keypoints, which give no mask."
    examples = labelled_only_in(labelled, examples)
    return Labelled("LabelMe", classes.names, examples, problem=problem, notes=notes)


def _kind(shape: Any) -> str:
    return str(shape.get("shape_type") or "polygon")


def _areas(drawing: Any) -> list[Any]:
    return [shape for shape in drawing["shapes"] if _kind(shape) not in KEYPOINTS]


def _load(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except ValueError as error:
        raise TokenrtError(f"{file} is not JSON: {error}") from error


def _draw(file: Path, image: Path, classes: ClassList) -> np.ndarray:
    mask, drawing = blank_mask(image), _load(file)
    height = drawing.get("imageHeight") or mask.shape[0]
    width = drawing.get("imageWidth") or mask.shape[1]
    if (height, width) != mask.shape:
        raise TokenrtError(f"{file} was drawn on an image of another size than {image}.")
    try:
        for shape in _areas(drawing):
            _draw_shape(mask, shape, classes.index(str(shape.get("label"))))
    except (ValueError, KeyError, TypeError, IndexError, OSError) as error:
        raise TokenrtError(f"{file} has a bad shape: {error}") from error
    return mask


def _draw_shape(mask: np.ndarray, shape: Any, index: int) -> None:
    points, kind = np.array(shape["points"], float), _kind(shape)
    if kind == "polygon":
        fill(mask, points, index)
    elif kind == "rectangle":
        fill_box(mask, points, index)
    elif kind == "circle":
        turns = np.exp(2j * np.pi * np.arange(360) / 360) * np.linalg.norm(points[1] - points[0])
        fill(mask, points[0] + np.stack([turns.real, turns.imag], 1), index)
    elif kind in ("line", "linestrip"):
        path = np.rint(points.repeat(2, 0)).astype(np.int32)
        cv2.polylines(mask, [path], False, (index,), LINE_WIDTH)
    elif kind == "mask":
        inside = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"])))) > 0
        left, top = points.min(0)
        window = mask[int(top) :, int(left) :][: len(inside), : inside.shape[1]]
        window[inside[: len(window), : window.shape[1]]] = index
    else:
        raise ValueError(f"a {kind} gives no mask")
