"""How a mask is drawn: which classes, how strongly, and in what colours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenrt.data.classes import VOID_NAMES
from tokenrt.data.colours import read_colours
from tokenrt.errors import TokenrtError
from tokenrt.labels import display_name, plain
from tokenrt.model import Model
from tokenrt.paint import Colour, Paint
from tokenrt.utils.console import say

Paints = Mapping[str, Paint]  # by the id of each bundle that has run


@dataclass(frozen=True)
class Style:
    show: Sequence[str] | str = ()  # by default, all but `background`
    opacity: float = 0.5
    colours: Mapping[str, Colour] | Path | str | None = None  # RGB; or a file, or a data set

    def __post_init__(self) -> None:
        if not 0 <= self.opacity <= 1:
            raise TokenrtError(f"OPACITY is {self.opacity:g}; it must be 0 to 1.")

    def paint(self, model: Model) -> Paint:
        if not model.is_segmenter:
            if self.show or self.colours or self.opacity != Style.opacity:
                raise TokenrtError("SHOW, OPACITY and COLOURS are for a segmenter's mask.")
            return Paint.of(())
        known, names = set(map(plain, model.labels)), ", ".join(dict.fromkeys(model.labels))
        show = self.show.split(",") if isinstance(self.show, str) else self.show
        if unknown := [name.strip() for name in show if plain(name) not in known | {""}]:
            raise TokenrtError(f"SHOW names {unknown[0]!r}, and the classes are {names}.")
        colours = self.colours or {}
        if isinstance(colours, str | Path):
            colours = read_colours(Path(colours).expanduser())
        given = {plain(display_name(name)): colour for name, colour in colours.items()}
        if given and known.isdisjoint(given):
            raise TokenrtError(f"COLOURS names none of the classes, which are {names}.")
        if strange := given.keys() - known - VOID_NAMES:
            say(f"COLOURS also names {', '.join(sorted(strange))}, which the model does not have.")
        for name, colour in given.items():
            if len(colour) != 3 or not all(0 <= level <= 255 for level in colour):
                raise TokenrtError(f"COLOURS gives {name} {colour}; write R G B, each 0 to 255.")
        return Paint.of(model.labels, set(map(plain, show)) - {""}, self.opacity, given)
