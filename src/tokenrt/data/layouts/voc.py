"""Pascal VOC, and CVAT's and LabelMe's exports in its form."""

from pathlib import Path

from tokenrt.data.layouts.paired import Pair, with_masks
from tokenrt.data.layouts.tree import WHOLE, Labelled, Tree, split_named
from tokenrt.errors import TokenrtError
from tokenrt.utils.files import read_text

MASK_FOLDERS = ("SegmentationClass", "SegmentationClassPNG")
CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


def read(tree: Tree) -> Labelled | None:
    roots = {
        tree.folder.joinpath(*folders[: folders.index(name)])
        for folders in set(map(tree.folders_of, tree.images))
        for name in MASK_FOLDERS
        if name in folders
    }
    pairs = [pair for root in sorted(roots) for pair in _pairs(tree, root)]
    usual = dict(enumerate(CLASSES.split()))
    return with_masks(tree, "Pascal VOC", pairs, usual) if roots else None


def _pairs(tree: Tree, root: Path) -> list[Pair]:
    def held(*folders: str) -> dict[str, Path]:
        return {
            str(Path(*path.parts[depth + 1 :]).with_suffix("")): path
            for path in tree.images
            if path.parts[:depth] == root.parts and path.parts[depth] in folders
        }

    depth = len(root.parts)
    images, masks = held("JPEGImages"), held(*MASK_FOLDERS)
    lists = {
        split_named(file.stem): file
        for file in sorted((root / "ImageSets" / "Segmentation").glob("*.txt"))
    }
    lists.pop(WHOLE, None)  # `trainval`, and CVAT's `default`
    listed = [
        (name.strip(), split)
        for split, file in lists.items()
        for name in read_text(file).splitlines()
        if name.strip()
    ]
    in_lists = {name for name, _ in listed}
    # VOC has far more images than masks.
    listed += [(name, tree.split_of(root / "x")) for name in masks if name not in in_lists]
    if missing := [name for name, _ in listed if name not in images]:
        folder = root / "JPEGImages"
        raise TokenrtError(f"{folder} has no image {missing[0]}. Export with the images.")
    return [(images[name], masks.get(name), split) for name, split in listed]
