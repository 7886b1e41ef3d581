"""The boards that the software GPU can stand in for."""

from dataclasses import dataclass

from tokenrt.errors import TokenrtError


@dataclass(frozen=True)
class Timing:
    """What the time model knows of a GPU."""

    multiprocessors: int
    megahertz: float
    int8_macs: float  # a multiprocessor's peak in a cycle; FP16's is half of it
    shared_kib: int  # of a multiprocessor
    threads: int  # that a multiprocessor holds at once
    level2_bytes: float = 0  # in a cycle, for the whole GPU; 0 takes the rate fitted to the H100
    dram_gbs: float = 0  # 0 leaves DRAM out, as for the calibration, whose data lay in the cache


@dataclass(frozen=True)
class Board:
    name: str
    sm: int
    multiprocessors: int
    megahertz: int
    shared_kib: int  # the most that a block may ask for
    level2_kib: int
    driver_version: int
    integrated: bool
    timing: Timing | None = None


# The two that the model is fitted to. The second is part of an H100, with Orin's instructions.
H100 = Timing(132, 1980, 4096, 228, 2048)
EIGHT_SMS = Timing(8, 1980, 2540, 228, 2048)

# From data sheets, but for the cache's rate, which is a guess. The Nano is the 8 GB, in MAXN_SUPER.
DRAM_EFFICIENCY = 0.8
ORIN_NANO = Timing(8, 1020, 2048, 164, 1536, level2_bytes=256, dram_gbs=DRAM_EFFICIENCY * 102)
AGX_ORIN = Timing(16, 1300, 2048, 164, 1536, level2_bytes=512, dram_gbs=DRAM_EFFICIENCY * 205)

BOARDS: dict[str, Board] = {
    board.name: board
    for board in (
        Board("orin-nano", 87, 8, 1020, 163, 2048, 12060, integrated=True, timing=ORIN_NANO),
        Board("agx-orin", 87, 16, 1300, 163, 4096, 12060, integrated=True, timing=AGX_ORIN),
        Board("thor", 110, 20, 1575, 227, 32768, 13000, integrated=True),
        Board("a100", 80, 108, 1410, 163, 40960, 13000, integrated=False),
        Board("a10", 86, 72, 1695, 99, 6144, 13000, integrated=False),
        Board("l4", 89, 58, 2040, 99, 49152, 13000, integrated=False),
        Board("h100", 90, 132, 1980, 227, 51200, 13000, integrated=False, timing=H100),
        Board("b200", 100, 148, 1965, 227, 129024, 13000, integrated=False),
        Board("rtx50", 120, 170, 2410, 99, 98304, 13000, integrated=False),
    )
}


def find_board(name: str) -> Board:
    if name not in BOARDS:
        raise TokenrtError(f"There is no board {name!r}. The boards are {', '.join(BOARDS)}.")
    return BOARDS[name]
