"""A data set's list of classes, and the class map that merges or drops them."""

from collections.abc import Iterable
from pathlib import Path

from tokenrt.data.class_files import class_lines
from tokenrt.errors import TokenrtError
from tokenrt.labels import plain

VOID = 255
VOID_NAMES = {"void", "unlabelled", "unlabeled", "ignore", "ignored"}


class ClassList:
    """A mask's classes. Case and spacing in names are ignored, and void names map to VOID."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._indices = dict.fromkeys(VOID_NAMES, VOID)
        for name in names:
            self.index(name)

    def index(self, name: str) -> int:
        if (key := plain(name)) not in self._indices:
            if len(self.names) == VOID:
                raise TokenrtError(f"With {name!r}, the masks have over {VOID} classes: the limit.")
            self._indices[key] = len(self.names)
            self.names.append(name)
        return self._indices[key]


def without_void(names: Iterable[str]) -> list[str]:
    return [name for name in names if plain(name) not in VOID_NAMES]


def read_class_map(path: Path, classes: list[str]) -> list[str]:
    """Each class's new name, by lines of `truck = car` or `pole = void`."""
    spellings = {plain(name): name for name in classes}
    known, renamed = set(spellings), {}
    for line in class_lines(path):
        old, _, new = (part.strip().strip('"') for part in line.partition("="))
        if not new:
            raise TokenrtError(f"{path} has {line!r}; write `truck = car`, or `pole = void`.")
        if plain(old) not in known or plain(old) in renamed:
            raise TokenrtError(
                f"{path} names {old!r} twice, or it is none of {', '.join(classes)}."
            )
        renamed[plain(old)] = spellings.setdefault(plain(new), new)
    return [renamed.get(plain(name), name) for name in classes]
