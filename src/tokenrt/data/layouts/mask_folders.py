"""`images/` beside `masks/` or `annotations/`, with the splits above or below them."""

import re
from functools import cache
from pathlib import Path

from tokenrt.data.layouts.paired import with_masks
from tokenrt.data.layouts.tree import Labelled, Tree, split_named
from tokenrt.errors import TokenrtError

_FOLDER = r"([a-z]+[ _-])?({})([ _-][a-z]+)?"
ROLES = {
    "image": re.compile(_FOLDER.format("images?|imgs?"), re.IGNORECASE),
    "mask": re.compile(_FOLDER.format("masks?|annotations?|ann|labels?"), re.IGNORECASE),
}


def read(tree: Tree) -> Labelled | None:
    @cache
    def place(folders: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
        """The path's role (image, mask or none), and the other folders, which pair its files."""
        for at, name in enumerate(folders):
            for role in (role for role, form in ROLES.items() if form.fullmatch(name)):
                others = (*folders[:at], *folders[at + 1 :])
                return role, tuple(each for each in others if not split_named(each))
        return "", folders

    found: dict[str, list[tuple[object, Path]]] = {"image": [], "mask": [], "": []}
    for path in tree.images:
        role, others = place(tree.folders_of(path))
        stem = path.stem.removesuffix("_mask") if role == "mask" else path.stem
        found[role].append(((tree.split_of(path), others, stem), path))
    masks: dict[object, Path] = {}
    if not (found["image"] and found["mask"]):
        return None
    for key, path in found["mask"]:
        if masks.setdefault(key, path) != path:
            raise TokenrtError(f"{masks[key]} and {path} are masks of one image. Keep one.")
    pairs = [(path, masks.get(key), tree.split_of(path)) for key, path in found["image"]]
    return with_masks(tree, "images beside masks", pairs) if any(x[1] for x in pairs) else None
