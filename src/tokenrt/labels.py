"""Class names: reading them, and matching a data set's to a model's."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tokenrt.errors import TokenrtError

SYNSET = re.compile(r"n\d{8}\b\s*")


def display_name(label: str) -> str:
    """`n01440764 tench, Tinca tinca` is shown as `tench`."""
    if synset := SYNSET.match(label):
        return label[synset.end() :].split(",")[0].replace("_", " ") or label
    return label


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def first_indices(labels: Sequence[str]) -> list[int]:
    """Each label's first index. Whole labels are compared, so ImageNet's two cranes differ."""
    seen: dict[str, int] = {}
    return [seen.setdefault(label, at) for at, label in enumerate(labels)]


def match_labels(names: Sequence[str], labels: Sequence[str], where: Path) -> list[int]:
    """Each name's index among a model's labels: by the label, its synset or its name."""
    known: dict[str, set[int]] = {}
    for index, label in zip(first_indices(labels), labels, strict=True):
        synset = SYNSET.match(label)
        for alias in (label, display_name(label), synset.group() if synset else label):
            known.setdefault(plain(alias), set()).add(index)
    indices: list[int] = []
    for name in names:
        synset = SYNSET.match(name)
        found = known.get(plain(synset.group() if synset else name), set())
        if len(found) > 1:
            options = " and ".join(repr(labels[index]) for index in sorted(found))
            raise TokenrtError(f"The class {name!r} in {where} could be {options}. Use one.")
        if not found:
            sample = ", ".join(labels[:5]) + (", ..." if len(labels) > 5 else "")
            raise TokenrtError(
                f"The class {name!r} in {where} is not one of the model's ({sample}). "
                "Rename it, or give the model's own LABELS."
            )
        indices += found
    return indices
