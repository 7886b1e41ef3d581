"""Draws a result over its frame."""

from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tokenrt.backends.frames import Staged
from tokenrt.paint import Paint
from tokenrt.preprocess import as_bgr
from tokenrt.result import Result

LEGEND_ROWS = 12
PANEL = (32, 32, 32)
Bgr = tuple[int, ...]
LegendRow = tuple[str, Bgr | None]


def draw_result(
    image: np.ndarray,
    given: np.ndarray | Staged,
    result: Result,
    paint: Paint,
    has_legend: bool,
    mark: str,
) -> np.ndarray:
    """Returns a new BGR image: the frame with its result drawn on it."""
    if not result.is_mask:
        picture = as_bgr(image)
        if picture is image:
            picture = picture.copy()
    elif isinstance(given, Staged) and given.picture is not None:
        picture = given.picture
    else:
        picture = paint.tinted(image, result.output)
    if has_legend:
        rows = legend(result, paint)
        write_rows(picture, [(mark, None), *rows] if mark else rows, 0)
    return picture


def legend(result: Result, paint: Paint) -> list[LegendRow]:
    if not result.is_mask:
        return [(f"{chance:.0%}  {label}", None) for label, chance in result.top(3)]
    shown = [at for at in result.shares if paint.shown[at]]
    largest = sorted(sorted(shown, key=result.shares.__getitem__, reverse=True)[:LEGEND_ROWS])
    return [(result.labels[at], tuple(paint.colours[at].tolist())) for at in largest]


def with_status(picture: np.ndarray, status: str) -> np.ndarray:
    """A copy for the window, with a line at its foot."""
    write_rows(
        picture := picture.copy(), [(status, None)], max(0, len(picture) - _size(picture) * 3)
    )
    return picture


def _size(picture: np.ndarray) -> int:
    return max(10, min(picture.shape[:2]) // 36)


def write_rows(picture: np.ndarray, rows: list[LegendRow], top: int) -> None:
    size = _size(picture)
    top += size // 2
    for text, swatch in rows:
        sprite = _sprite(text[:80], swatch, size)
        place = picture[top : top + len(sprite), size // 2 : size // 2 + sprite.shape[1]]
        place[:] = sprite[: place.shape[0], : place.shape[1]]
        top += len(sprite)


@lru_cache(512)
def _sprite(text: str, swatch: Bgr | None, size: int) -> np.ndarray:
    """Pillow draws the text, since OpenCV 4's fonts have only ASCII."""
    font, margin = _font(size), size // 4
    left = margin + (size + margin if swatch else 0)
    sprite = Image.new(
        "RGB", (left + int(font.getlength(text)) + 2 * margin, size + 2 * margin), PANEL
    )
    pen = ImageDraw.Draw(sprite)
    if swatch:
        pen.rectangle((margin, margin, margin + size - 1, margin + size - 1), swatch)
    pen.text((left, sprite.height / 2), text.replace("\n", " "), "white", font, anchor="lm")
    return np.asarray(sprite)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except OSError:
        return ImageFont.load_default(size)
