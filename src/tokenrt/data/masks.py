"""Grey, palette and colour masks, and what their values mean."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from tokenrt.data.classes import VOID, ClassList
from tokenrt.data.images import open_upright
from tokenrt.errors import TokenrtError
from tokenrt.utils.console import progress

COLOUR = 1 << 24  # a mask value from here up is COLOUR + 0xRRGGBB
GREY = 0x010101
BLACK, WHITE = COLOUR, COLOUR + 255 * GREY
BLENDS = 6  # this many values that occur only along edges mean that the mask was smoothed
MOST_VALUES = 1024


@dataclass(frozen=True)
class IndexedMask:
    """A mask, as its distinct colours and each pixel's index among them."""

    colour_ids: np.ndarray
    colours: np.ndarray  # COLOUR + 0xRRGGBB
    indices: np.ndarray | None  # each colour's palette index, or its level in a one-channel mask

    @property
    def is_plain_grey(self) -> bool:
        if self.indices is None:
            return False
        return bool((self.colours == COLOUR + GREY * self.indices).all())

    @property
    def solid_colours(self) -> set[int]:
        """The colours that fill at least one 3x3 square."""
        colour_ids, square = self.colour_ids.astype(np.float32), np.ones((3, 3), np.uint8)
        inner = self.colour_ids[cv2.erode(colour_ids, square) == cv2.dilate(colour_ids, square)]
        return set(self.colours[np.bincount(inner, minlength=len(self.colours)) > 0].tolist())


def read_drawing(path: Path) -> IndexedMask:
    with open_upright(path) as image:
        if image.format == "JPEG":
            raise TokenrtError(f"{path} is a JPEG, which blurs classes. Save masks as PNG.")
        if image.mode in ("L", "P", "I", "I;16", "1"):
            pixels = np.asarray(image).astype(np.int32) * (255 if image.mode == "1" else 1)
            indices, colour_ids = _distinct(pixels)
            colours = COLOUR + GREY * indices.clip(0, 255) + (indices > 255) * indices
            if image.mode == "P":
                colours = _packed(np.resize(image.getpalette() or [], (256, 3)))[indices]
            return IndexedMask(colour_ids, colours, indices)
        pixels = np.asarray(image.convert("RGBA"))
    packed, alpha = _packed(pixels), pixels[..., 3].astype(np.int32)
    if alpha.min() < alpha.max() or not alpha.any():
        if packed.min() == packed.max() and packed.max() in (BLACK, WHITE):
            packed = COLOUR + GREY * alpha
        elif alpha.any() or packed.min() == packed.max():
            packed = np.where(alpha > alpha.max() // 2, packed, BLACK)
    colours, colour_ids = _distinct(packed)
    channels = _channels(colours)
    is_one_channel = (channels == channels[:, :1]).all() or channels.any(0).sum() == 1
    return IndexedMask(colour_ids, colours, channels.max(1) if is_one_channel else None)


@dataclass
class MaskKey:
    meaning: dict[int, int]  # an index or a colour -> a class, or VOID
    source: str  # where the classes are listed, for messages
    is_smoothed: bool = False
    _seen: dict[int, tuple[int, Path]] = field(default_factory=dict)

    def decode(self, path: Path) -> np.ndarray:
        drawing, by_colour = read_drawing(path), max(self.meaning) >= COLOUR
        values = drawing.colours if by_colour else self.indices_of(drawing, path)
        if self.is_smoothed:  # edges blend two colours, so each pixel takes the nearer one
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
        classes = np.array([self.meaning[each] for each in values.tolist()], np.uint8)
        return classes[drawing.colour_ids]

    def indices_of(self, drawing: IndexedMask, path: Path) -> np.ndarray:
        """Check that an index has one colour in every file. A grey above 0 suits any palette."""
        advice = f"Give {self.source} each class's colour, as `name R G B`."
        if drawing.indices is None:
            raise TokenrtError(f"{path} is in colour. {advice}")
        for index, colour in zip(drawing.indices.tolist(), drawing.colours.tolist(), strict=True):
            first, other = self._seen.setdefault(index, (colour, path))
            if colour != first and COLOUR + GREY * max(index, 1) not in (colour, first):
                raise TokenrtError(f"The palettes of {other} and {path} differ. {advice}")
        return drawing.indices


@dataclass
class Survey:
    """The values that occur in a sample of masks."""

    colours: set[int] = field(default_factory=set)
    solid_colours: set[int] = field(default_factory=set)
    indices: set[int] = field(default_factory=set)
    index_error: TokenrtError | None = None  # why they cannot be read by index, if so

    @property
    def is_black_and_white(self) -> bool:
        return {WHITE} <= self.colours <= {BLACK, WHITE}

    @property
    def is_plain_grey(self) -> bool:
        return not self.index_error and set(map(_grey, self.indices)) == self.colours


def find_key(
    masks: Sequence[Path], listed: Mapping[int, str], file: Path | None, classes: ClassList
) -> MaskKey:
    """Work out what the masks' values mean. `listed` wins, and conventions fill in the rest."""
    key = MaskKey({}, str(file or "the layout's usual classes.txt"))
    survey = _survey(masks, key)
    by_colour = {value if value >= COLOUR else _grey(value): name for value, name in listed.items()}
    if _has_blended_edges(survey, by_colour.keys()):
        if len(survey.solid_colours) != 2 or len(listed) > 2:
            raise TokenrtError(
                f"The edges of masks such as {masks[0]} were smoothed, so their classes cannot be "
                "told there. Export them again without anti-aliasing, or resize them by nearest."
            )
        key.is_smoothed, survey.colours = True, survey.solid_colours
        survey.index_error = TokenrtError(f"{masks[0]} is smoothed.")
    names = _names_by_value(survey, listed, by_colour)
    key.meaning = {value: classes.index(name) for value, name in names.items()}
    return key


def _survey(masks: Sequence[Path], key: MaskKey) -> Survey:
    survey = Survey()
    for path in progress(masks, "reading masks"):
        drawing = read_drawing(path)
        colours = set(drawing.colours.tolist())
        survey.colours |= colours
        if not colours <= survey.solid_colours:  # finding solid colours is slow
            survey.solid_colours |= drawing.solid_colours
        try:
            survey.indices.update(key.indices_of(drawing, path).tolist())
        except TokenrtError as error:
            survey.index_error = survey.index_error or error
        if len(survey.colours) > MOST_VALUES:
            raise TokenrtError(f"With {path}, the masks hold too many values. Were they smoothed?")
    return survey


def _has_blended_edges(survey: Survey, listed_colours: Collection[int]) -> bool:
    only_along_edges = (survey.colours - survey.solid_colours).difference(listed_colours)
    return len(only_along_edges) >= BLENDS and len(survey.colours) > 2 * len(survey.solid_colours)


def _names_by_value(
    survey: Survey, listed: Mapping[int, str], by_colour: dict[int, str]
) -> dict[int, str]:
    """Class names by mask value. The keys are either all indices or all colours."""
    lists_two, holds_two = listed.keys() == {0, 1}, survey.indices == {0, VOID}
    if survey.is_black_and_white and (lists_two or not listed):  # white is the object
        return {BLACK: listed.get(0, "class 0"), WHITE: listed.get(1, "class 1")}
    lists_colours = max(listed, default=0) >= COLOUR
    if lists_colours or (survey.colours <= by_colour.keys() and not survey.is_plain_grey):
        return by_colour
    if survey.index_error and listed:
        raise survey.index_error
    is_one_colour_on_black = holds_two and not survey.is_plain_grey
    if survey.index_error or (is_one_colour_on_black and not listed):
        return {colour: _value_name(colour) for colour in sorted(survey.colours)}
    if lists_two and holds_two:
        return {0: listed[0], VOID: listed[1]}
    names = dict(listed or {index: _value_name(index) for index in sorted(survey.indices - {VOID})})
    names.setdefault(VOID, "void")
    return names


def _grey(level: int) -> int:
    return COLOUR + GREY * level


def _distinct(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. It sorts only the first pixel of each run, which is faster."""
    flat = pixels.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    values, colour_ids = np.unique(flat[starts], return_inverse=True)
    return values, colour_ids.repeat(np.diff(starts, append=len(flat))).reshape(pixels.shape)


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., at].astype(np.int32) for at in range(3))
    return np.asarray(COLOUR + (red << 16) + (green << 8) + blue)


def _channels(colours: np.ndarray) -> np.ndarray:
    return np.asarray(colours[:, None] >> np.array([16, 8, 0]) & 255)


def _value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else f"class {value}"
