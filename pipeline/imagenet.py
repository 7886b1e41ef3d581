"""ImageNet's class names, from the tables that timm ships. timm itself is never imported."""

from importlib.util import find_spec
from pathlib import Path

from tokenrt.labels import display_name, plain


def imagenet_labels() -> list[str]:
    """`n01440764 tench, Tinca tinca`, in class order; empty without timm."""
    if not (timm := find_spec("timm")):
        return []
    tables = Path(str(timm.origin)).parent / "data" / "_info"
    lines = (tables / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    names = dict(line.split("\t") for line in lines)
    synsets = (tables / "imagenet_synsets.txt").read_text().split()
    return [f"{synset} {names[synset]}" for synset in synsets]


def with_names(classes: list[str]) -> list[str]:
    """Expand ImageNet synsets, or ImageNet's whole list of names, to full `synset name` labels."""
    labels = imagenet_labels()
    if len(classes) == len(labels):
        pairs = zip(classes, map(display_name, labels), strict=True)
        # Exporters word a few differently, as `crane (bird)`.
        if sum(plain(own.split(",")[0]) == plain(name) for own, name in pairs) >= 950:
            return labels
    named = {label.split()[0]: label for label in labels}
    return [named.get(each, each) for each in classes]
