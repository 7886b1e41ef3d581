"""Grey, palette and colour masks, and what their values mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from tokenrt.console import progress
from tokenrt.data.classes import VOID, ClassList
from tokenrt.data.images import open_upright
from tokenrt.errors import TokenrtError

COLOUR = 1 << 24  # a mask value from here up is COLOUR + 0xRRGGBB
GREY = 0x010101
BLACK, WHITE = COLOUR, COLOUR + 255 * GREY
BLENDS = 6  # so many values that lie only along edges are smoothing, and no classes
MOST_VALUES = 1024


@dataclass(frozen=True)
class Drawing:
    """A mask, as the few colours that it has and each pixel's place among them."""

    places: np.ndarray
    looks: np.ndarray  # COLOUR + 0xRRGGBB
    indices: np.ndarray | None  # in a palette, or the level of the one channel that is drawn in

    @property
    def is_plain_grey(self) -> bool:
        return self.indices is not None and bool((self.looks == COLOUR + GREY * self.indices).all())

    @property
    def solid_looks(self) -> set[int]:
        """Those that fill at least 3x3 pixels."""
        places, square = self.places.astype(np.float32), np.ones((3, 3), np.uint8)
        inner = self.places[cv2.erode(places, square) == cv2.dilate(places, square)]
        return set(self.looks[np.bincount(inner, minlength=len(self.looks)) > 0].tolist())


def read_drawing(path: Path) -> Drawing:
    with open_upright(path) as image:
        if image.format == "JPEG":
            raise TokenrtError(f"{path} is a JPEG, which blurs classes. Save masks as PNG.")
        if image.mode in ("L", "P", "I", "I;16", "1"):
            pixels = np.asarray(image).astype(np.int32) * (255 if image.mode == "1" else 1)
            indices, places = _distinct(pixels)
            looks = COLOUR + GREY * indices.clip(0, 255) + (indices > 255) * indices
            if image.mode == "P":
                looks = _packed(np.resize(image.getpalette() or [], (256, 3)))[indices]
            return Drawing(places, looks, indices)
        pixels = np.asarray(image.convert("RGBA"))
    colours, alpha = _packed(pixels), pixels[..., 3].astype(np.int32)
    if alpha.min() < alpha.max() or not alpha.any():
        if colours.min() == colours.max() and colours.max() in (BLACK, WHITE):
            colours = COLOUR + GREY * alpha
        elif alpha.any() or colours.min() == colours.max():
            colours = np.where(alpha > alpha.max() // 2, colours, BLACK)
    looks, places = _distinct(colours)
    channels = _channels(looks)
    is_one_channel = (channels == channels[:, :1]).all() or channels.any(0).sum() == 1
    return Drawing(places, looks, channels.max(1) if is_one_channel else None)


@dataclass
class MaskKey:
    meaning: dict[int, int]  # an index or a look -> a class, or VOID
    source: str  # of the classes
    is_smoothed: bool = False
    _seen: dict[int, tuple[int, Path]] = field(default_factory=dict)

    def decode(self, path: Path) -> np.ndarray:
        drawing, by_look = read_drawing(path), max(self.meaning) >= COLOUR
        values = drawing.looks if by_look else self.indices_of(drawing, path)
        if self.is_smoothed:  # between two colours, so each pixel takes the nearer
            ends = np.array(list(self.meaning))
            values = ends[np.abs(_channels(values)[:, None] - _channels(ends)).sum(2).argmin(1)]
        if unknown := [value for value in values.tolist() if value not in self.meaning]:
            problem = f"{path} holds {_value_name(unknown[0])}, which {self.source} does not list."
            if len(unknown) >= BLENDS:
                problem += " Were its edges smoothed?"
            elif unknown[0] == 0:
                problem += " Add `0 background` to it, or `0 void` if those pixels have no label."
            elif unknown[0] == len(self.meaning.keys() - {VOID}):
                problem += " If the masks count from 1, begin each of its lines with its number."
            raise TokenrtError(problem)
        return np.array([self.meaning[each] for each in values.tolist()], np.uint8)[drawing.places]

    def indices_of(self, drawing: Drawing, path: Path) -> np.ndarray:
        """An index must look the same in every file. A plain grey above 0 suits any palette."""
        advice = f"Give {self.source} each class's colour, as `name R G B`."
        if drawing.indices is None:
            raise TokenrtError(f"{path} is in colour. {advice}")
        for index, look in zip(drawing.indices.tolist(), drawing.looks.tolist(), strict=True):
            first, other = self._seen.setdefault(index, (look, path))
            if look != first and COLOUR + GREY * max(index, 1) not in (look, first):
                raise TokenrtError(f"The palettes of {other} and {path} differ. {advice}")
        return drawing.indices


def find_key(
    masks: Sequence[Path], listed: Mapping[int, str], file: Path | None, classes: ClassList
) -> MaskKey:
    """What `listed` says wins. Conventions fill in only what it leaves open."""
    key = MaskKey({}, str(file or "the layout's usual classes.txt"))
    looks, solid, indices = set[int](), set[int](), set[int]()
    unindexed: TokenrtError | None = None
    for path in progress(masks, "reading masks"):
        looks.update((drawing := read_drawing(path)).looks.tolist())
        solid |= drawing.solid_looks if not solid.issuperset(drawing.looks.tolist()) else set()
        try:
            indices.update(key.indices_of(drawing, path).tolist())
        except TokenrtError as error:
            unindexed = unindexed or error
        if len(looks) > MOST_VALUES:
            raise TokenrtError(f"With {path}, the masks hold too many values. Were they smoothed?")
    by_look = {v if v >= COLOUR else COLOUR + GREY * v: name for v, name in listed.items()}
    if len(looks - solid - by_look.keys()) >= BLENDS and len(looks) > 2 * len(solid):
        if len(solid) != 2 or len(listed) > 2:
            raise TokenrtError(
                f"The edges of masks such as {masks[0]} were smoothed, so their classes cannot be "
                "told there. Export them again without anti-aliasing, or resize them by nearest."
            )
        key.is_smoothed, looks, unindexed = True, solid, TokenrtError(f"{masks[0]} is smoothed.")
    is_binary = {WHITE} <= looks <= {BLACK, WHITE}
    is_plain_grey = not unindexed and {COLOUR + GREY * each for each in indices} == looks
    if is_binary and (not listed or listed.keys() == {0, 1}):  # white is the object
        names = {BLACK: listed.get(0, "class 0"), WHITE: listed.get(1, "class 1")}
    elif max(listed, default=0) >= COLOUR or (looks <= by_look.keys() and not is_plain_grey):
        names = by_look
    elif unindexed and listed:
        raise unindexed
    elif unindexed or (not listed and not is_plain_grey and indices == {0, VOID}):  # red on black
        names = {look: _value_name(look) for look in sorted(looks)}
    elif listed.keys() == {0, 1} and indices == {0, VOID}:
        names = {0: listed[0], VOID: listed[1]}
    else:
        names = dict(listed or {v: _value_name(v) for v in sorted(indices - {VOID})})
        names.setdefault(VOID, "void")
    key.meaning = {value: classes.index(name) for value, name in names.items()}
    return key


def _distinct(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the runs' first pixels, which are far fewer than all."""
    flat = pixels.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    values, places = np.unique(flat[starts], return_inverse=True)
    return values, places.repeat(np.diff(starts, append=len(flat))).reshape(pixels.shape)


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., at].astype(np.int32) for at in range(3))
    return np.asarray(COLOUR + (red << 16) + (green << 8) + blue)


def _channels(looks: np.ndarray) -> np.ndarray:
    return np.asarray(looks[:, None] >> np.array([16, 8, 0]) & 255)


def _value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else f"class {value}"
