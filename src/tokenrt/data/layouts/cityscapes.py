"""Cityscapes, as the 19 classes that its benchmark scores, or as a file of classes says."""

import re

from tokenrt.data.layouts.paired import with_masks
from tokenrt.data.layouts.tree import Labelled, Tree

CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip
KEYS = {
    "labelIds": {value: CLASSES.get(value, "void") for value in range(34)},
    "labelTrainIds": dict(enumerate(CLASSES.values())),
}
MASK = re.compile(rf"(.+)_(gtFine|gtCoarse)_({'|'.join(KEYS)})")


def read(tree: Tree) -> Labelled | None:
    found = [(name, path) for path in tree.images if (name := MASK.fullmatch(path.stem))]
    if not found:
        return None
    variants = {(name[2], name[3]) for name, _ in found}
    quality, ids = min(variants, key=lambda variant: (variant[0] != "gtFine", variant))
    masks = {name[1]: path for name, path in found if (name[2], name[3]) == (quality, ids)}
    pairs = [
        (path, masks.get(path.stem.removesuffix("_leftImg8bit")), tree.split_of(path))
        for path in tree.images
        if path.stem.endswith("_leftImg8bit")
    ]
    return with_masks(tree, f"Cityscapes, by {ids}", pairs, KEYS[ids])
