"""The tile shapes of products. Unless a comment says otherwise, they were timed on an H100."""

from dataclasses import dataclass
from math import inf

from tokenrt.bundle.targets import THOR
from tokenrt.plugins.planning import ANY, BUSY, FULL, IDLE, LOADED, Loads


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    loads: Loads
    warps: int = 4
    stages: int = 3
    step: int = 128  # the most bytes of each row that one loop iteration reads
    by_columns: bool = False  # neighbouring programs share weights, and not rows
    only_sm: int | None = None


SMALL_TILES = (Tile(64, 64, IDLE, stages=4), Tile(32, 32, IDLE, stages=4, step=256))
LARGE_TILES = (
    Tile(128, 64, LOADED),
    Tile(64, 128, LOADED),
    Tile(64, 64, LOADED),
    Tile(128, 128, FULL, warps=8),  # with 4, Triton 3.9 spills
    Tile(32, 64, BUSY, warps=2),
)
STEM_TILES = (Tile(128, 64, ANY), Tile(256, 64, (2000, inf), warps=8))
MAP_TILES = (
    Tile(64, 32, IDLE, stages=4, step=512),
    SMALL_TILES[1],
    Tile(128, 64, LOADED),
    Tile(64, 64, BUSY, stages=4),
    Tile(64, 64, FULL),
    Tile(128, 128, FULL, warps=8),
)
PATCH_TILES = (Tile(16, 32, IDLE, stages=4, step=512), LARGE_TILES[0], Tile(64, 64, FULL))
# For INT8 on Thor's tcgen05 tensor cores, whose full rate needs 128 rows. They were never timed.
TENSOR_MEMORY_TILES = (
    Tile(128, 64, (0, FULL[0]), only_sm=THOR),
    Tile(128, 128, FULL, warps=8, only_sm=THOR),
)
