"""Shapes that are fitted to an Orin, for any size and batch.

An Orin has few multiprocessors and a slow cache, and a part-filled last wave of programs costs as
much as a full one. So these shapes give a few large programs that fill whole waves. The rules were
chosen by simulated time, and have not been timed on a GPU.
"""

from dataclasses import dataclass

from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.planning import ANY, dividing, power_of_two, powers_of_two, tiles
from tokenrt.plugins.steps.tiles import Tile
from tokenrt.types import Size

MULTIPROCESSORS = (8, 16)  # an Orin Nano's and an AGX Orin's
MOST_ROWS = {64: 208, 128: 208, 192: 112}  # by tile width; more rows would spill with 8 warps
FEWEST_STREAMED_BYTES = 500_000
LONGEST_HELD_ROW = 384  # bytes that `project_rows` keeps in registers


@dataclass(frozen=True)
class Strip:
    """The part of a map that one program computes, from top to bottom."""

    across: int
    lines: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Band:
    """A program's rows, and its span of the columns, which it computes `columns` at a time."""

    rows: int
    span: int
    columns: int


def product_tiles(rows: int, columns: int, row_bytes: int, source_bytes: int) -> list[Tile]:
    """The cheapest tile for each size of Orin. `row_bytes` is the length of a weight's row."""
    shapes = [
        (height, width)
        for width, most in MOST_ROWS.items()
        for height in range(32, most + 1, 16)
        if columns % width == 0 and _has_no_repeated_work(height, width)
    ]
    found = []
    for multiprocessors in MULTIPROCESSORS if shapes else ():
        costs = {shape: _cost(shape, rows, columns, multiprocessors) for shape in shapes}
        height, width = min(shapes, key=costs.__getitem__)
        is_one_wave = tiles(rows, height) * (columns // width) <= multiprocessors
        warps = 8 if height * width >= (64 * 64 if is_one_wave else 96 * 128) else 4
        step = 256 if is_one_wave and height + width <= 192 else 128
        by_columns = columns * row_bytes > source_bytes
        tile = Tile(height, width, ANY, warps, step=step, by_columns=by_columns, only_sm=ORIN)
        found.append(tile)
    return list(dict.fromkeys(found))


def _has_no_repeated_work(height: int, width: int) -> bool:
    """Triton gives all of a tile's parts the layout that suits the last part.

    Unless that part is wider than it is tall, the warps split the rows, and some would repeat work.
    """
    row_parts, column_parts = powers_of_two(height), powers_of_two(width)
    return len(row_parts) * len(column_parts) == 1 or row_parts[-1] < column_parts[-1]


def _cost(shape: Size, rows: int, columns: int, multiprocessors: int) -> float:
    """Estimated cycles per byte of K: tensor-core time plus the cache's time for both operands."""
    height, width = shape
    waves = tiles(tiles(rows, height) * (columns // width), multiprocessors)
    # Each further part of the rows reads the weights from shared memory again.
    parts = 1 + 0.06 * (len(powers_of_two(height)) - 1)
    return waves * (height * width / 2048 + (height + width) / 40) * parts


def streaming_tiles(rows: int, weight_bytes: int) -> list[Tile]:
    if weight_bytes < FEWEST_STREAMED_BYTES:
        return []
    height = min(64, max(16, power_of_two(rows)))
    return [Tile(height, 64, ANY, step=256, by_columns=True, only_sm=ORIN)]


def sliding_strip(size: Size, pixel_bytes: int, columns: int, batch: int) -> Strip | None:
    """A warp holds nine taps of 16 columns, which fit in registers up to 128-byte pixels."""
    if pixel_bytes not in (32, 64, 128) or columns % 64:
        return None
    across = 16 if pixel_bytes == 128 else 32
    side_by_side = tiles(size[1], across) * (columns // 64) * batch
    return Strip(
        across, _strip_length(size[0], side_by_side, wave=16, warm_up=2), 64, warps=4, stages=3
    )


def stem_strip(pooled: Size, columns: int, batch: int, int8: bool) -> Strip:
    """A warp holds the weights of 32 columns at INT8, and of 16 at FP16."""
    width = dividing(columns, 64)
    side_by_side = tiles(pooled[1], 15) * (columns // width) * batch
    lines = _strip_length(pooled[0], side_by_side, wave=32, warm_up=1)
    return Strip(16, lines, width, warps=width // (32 if int8 else 16), stages=2)


def _strip_length(height: int, side_by_side: int, wave: int, warm_up: int) -> int:
    """The strip length that finishes soonest, if each strip computes `warm_up` extra lines."""

    def time(lines: int) -> int:
        return tiles(side_by_side * tiles(height, lines), wave) * (lines + warm_up)

    return min(range(1, height + 1), key=time)


def row_band(rows: int, columns: int, row_bytes: int) -> Band | None:
    """Each span of the columns computes the LayerNorm again, so there are at most two."""
    if row_bytes > LONGEST_HELD_ROW or columns % 64:
        return None
    if columns % 256 == 0:
        return Band(64, columns // 2, 128 if row_bytes <= 256 else 64)  # a longer row would spill
    fills_the_gpu = rows >= 64 * 2 * MULTIPROCESSORS[0]
    return Band(64 if fills_the_gpu else 32, columns, dividing(columns, 128))
