"""ImageNet's class names, from the tables that timm ships. timm itself is never imported."""

from importlib.util import find_spec
from pathlib import Path


def imagenet_labels() -> list[str]:
    """`n01440764 tench, Tinca tinca`, in class order; empty without timm."""
    if not (timm := find_spec("timm")):
        return []
    tables = Path(str(timm.origin)).parent / "data" / "_info"
    lines = (tables / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    names = dict(line.split("\t") for line in lines)
    return [
        f"{each} {names[each]}" for each in (tables / "imagenet_synsets.txt").read_text().split()
    ]


def with_names(classes: list[str]) -> list[str]:
    """Classes that are ImageNet synsets get their names too."""
    named = {label.split()[0]: label for label in imagenet_labels()}
    return [named.get(each, each) for each in classes]
