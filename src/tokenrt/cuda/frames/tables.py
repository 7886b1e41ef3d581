"""The tables that make the frame kernels do what `preprocess` and the overlay do on the CPU.

A table is a header of eight INT32s, and then arrays. The kernels say what each holds.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokenrt.cuda.frames.filters import Filter, frame_filters
from tokenrt.paint import Paint
from tokenrt.preprocess import Fit, mask_sources
from tokenrt.types import Size

HEADER = 8
RESIZED_PIXELS = 128  # written by one program of the `resize` kernel, all in one line
TINTED_WORDS, TINTED_LINES = 512, 4  # written by one program of the `tint` kernel
WEIGHT_BITS = 14
TAPS_AT_ONCE = 4

Shape = tuple[int, int, int]  # height, width, channels
Box = tuple[slice, slice]


class Rounding(NamedTuple):
    weight_bits: int
    dropped_bits: int  # low bits cleared from each line's weighted term, which has 21 fraction bits


# A resize with no halving rounds as OpenCV does, and so gives the CPU's own bytes.
EXACT, OPENCV = Rounding(WEIGHT_BITS, 0), Rounding(11, 19)


class Pass(NamedTuple):
    """One launch of a frame kernel."""

    table: bytes
    grid: tuple[int, int, int]
    output_bytes: int


def pitch_of(width: int, channels: int) -> int:
    """The bytes from one line to the next: the kernels move whole 4-byte words."""
    return -(-width * channels // 4) * 4


@lru_cache(64)
def resize_plan(shape: Shape, fit: Fit, size: Size) -> tuple[Box, list[Pass]]:
    """The part of the frame that is needed, and the passes from it to the network's input."""
    (down, across), *later = frame_filters(shape[:2], fit, size)
    box = slice(0, shape[0]), slice(0, shape[1])
    if fit.interpolation:
        (lines, down), (columns, across) = down.cropped(), across.cropped()
        box = lines, columns
    pairs = [(down, across), *later]
    width, channels = box[1].stop - box[1].start, shape[2]
    passes = []
    for at, (down, across) in enumerate(pairs, 1):
        out_pitch = 3 * across.outputs if at == len(pairs) else pitch_of(across.outputs, 3)
        layout = (pitch_of(width, channels), channels, out_pitch)
        is_bilinear = not fit.interpolation and max(len(down.weights), len(across.weights)) <= 2
        passes.append(_resize_pass(down, across, layout, OPENCV if is_bilinear else EXACT))
        width, channels = across.outputs, 3
    return box, passes


def _resize_pass(
    down: Filter, across: Filter, layout: tuple[int, int, int], rounding: Rounding
) -> Pass:
    """`layout` is the source's pitch and channels, and the output's pitch."""
    line_weights, weights = (_fixed_point(f.weights, rounding.weight_bits) for f in (down, across))
    weights = np.pad(weights, ((0, -len(weights) % TAPS_AT_ONCE), (0, 0)))
    pairs = weights[0::2] & 0xFFFF | weights[1::2] << 16
    header = (down.outputs, across.outputs, len(line_weights), len(weights) // TAPS_AT_ONCE)
    arrays = (down.firsts, line_weights, across.firsts, pairs)
    table = _pack_table((*header, *layout, -(1 << rounding.dropped_bits)), *arrays)
    grid = (-(-across.outputs // RESIZED_PIXELS), down.outputs, 1)
    return Pass(table, grid, down.outputs * layout[2])


def _fixed_point(weights: np.ndarray, bits: int) -> np.ndarray:
    """The running sums are rounded, so that each output's weights still add up to exactly one."""
    sums = np.rint(weights.cumsum(0) * 2**bits).astype(np.int32) << (WEIGHT_BITS - bits)
    return np.diff(sums, axis=0, prepend=np.int32(0))


@lru_cache(64)
def tint_pass(shape: Shape, mask_size: Size, class_bytes: int) -> Pass:
    height, width, channels = shape
    mask_lines, mask_columns = mask_sources(mask_size, (height, width))
    # A run is up to TINTED_LINES lines of the frame that lie on one line of the mask.
    into_mask_line = np.arange(height) - np.searchsorted(mask_lines, mask_lines)
    firsts = np.flatnonzero(into_mask_line % TINTED_LINES == 0)
    counts = np.diff(firsts, append=height)
    words = pitch_of(width, 3) // 4
    left = np.arange(words) * 4 // 3  # a word of the picture holds parts of two pixels
    under_word = mask_columns[left] | mask_columns[np.minimum(left + 1, width - 1)] << 16
    header = (len(firsts), words, pitch_of(width, channels) // 4, channels, class_bytes)
    table = _pack_table(header, firsts, counts, mask_lines[firsts] * mask_size[1], under_word)
    return Pass(table, (-(-words // TINTED_WORDS), len(firsts), 1), 4 * words * height)


@lru_cache(64)
def paint_table(paint: Paint, least_confidence: float) -> bytes:
    """The opacity in 256ths and the FP32 threshold; then each class's B, G, R, and 255 if shown."""
    header = (round(256 * paint.opacity), int(np.float32(least_confidence).view(np.int32)))
    colours = np.column_stack([paint.colours, 255 * paint.shown]).astype(np.uint8)
    return _pack_table(header, colours.view(np.int32))


def _pack_table(header: tuple[int, ...], *arrays: np.ndarray) -> bytes:
    padded = np.pad(header, (0, HEADER - len(header)))
    return np.concatenate([padded, *(each.ravel() for each in arrays)]).astype(np.int32).tobytes()
