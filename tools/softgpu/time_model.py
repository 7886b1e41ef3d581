"""A launch's time, from the counts that the driver writes to SOFTGPU_PROFILE."""

import json
from dataclasses import dataclass, fields
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from tools.softgpu.boards import H100, Timing

FIT = Path(__file__).with_name("fit.json")
PATH_LATENCIES = (0, 300, 600, 1200)  # of global memory, in cycles; as in driver/critical_path.h
SECTOR_BYTES = 32
WARP_THREADS = 32
MULTIPROCESSOR_REGISTERS = 65536
REGISTER_GRANULE = 8
RESERVED_SHARED_BYTES = 1024  # the system's, in every block


@dataclass(frozen=True)
class Counts:
    """What one launch did, summed over its blocks."""

    kernel: str
    blocks: int
    warps: int  # in a block
    registers: int  # of a thread
    shared_bytes: int
    overlapped: bool
    path: tuple[float, ...]  # a block's longest chain in cycles, at each of PATH_LATENCIES

    # Warp instructions, by the unit that they occupy.
    free: int
    integer: int
    float_: int
    half: int
    convert: int
    special: int
    shuffle: int
    shared: int
    global_: int
    tensor: int
    control: int

    wavefronts: int  # of shared memory
    lines: int  # of 128 bytes, in global memory
    sectors_read: int  # from the L2 cache
    sectors_written: int
    macs_fp16: int
    macs_int8: int
    dram_sectors: int = 0
    ptx: str = ""  # the path of the kernel's source

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Counts":
        keys = {field.name: field.name.rstrip("_") for field in fields(cls)}
        values = {name: record[key] for name, key in keys.items() if key in record}
        values.update(overlapped=bool(record["overlapped"]), path=tuple(record["path"]))
        return cls(**values)

    @property
    def issued(self) -> int:
        arithmetic = self.integer + self.float_ + self.half + self.convert + self.special
        memory = self.shuffle + self.shared + self.global_
        return arithmetic + memory + self.tensor + self.control


@dataclass(frozen=True)
class Parameters:
    """The fitted constants. A cost is in a multiprocessor's cycles."""

    launch: float  # the microseconds that a launch takes to start, at the H100's clock
    overlapped: float  # the same, for one that overlaps the launch before it
    memory: float  # the latency of global memory
    path: float  # scales the longest chain
    hidden: float  # the part of that chain which an overlapping launch still pays
    integer: float  # the cost of an integer instruction
    issue: float  # the cost of issuing any instruction
    half: float  # the cost of an FP16 instruction, which shares the integers' unit
    special: float  # the cost of a special function
    convert: float  # the cost of a conversion, which shares the special functions' unit
    tensor: float  # scales the time of the tensor cores at their peak
    shared: float  # the cost of a wavefront, a shuffle or a line
    port: float  # bytes in a cycle between a multiprocessor and the L2 cache
    level2: float  # bytes in a cycle of the whole L2 cache
    write: float  # how many sectors read are as dear as one written
    block: float  # the cost of starting a block
    pipes: float  # the norm that combines the resources: 1 adds them, infinity takes the busiest
    mix: float  # the norm that combines the resources with the latency


@cache
def fitted() -> Parameters:
    return Parameters(**json.loads(FIT.read_text()))


def read_profile(path: Path | str) -> list[Counts]:
    """One record for each launch, in the order in which they ran."""
    return [Counts.from_record(json.loads(line)) for line in Path(path).read_text().splitlines()]


def microseconds(counts: Counts, timing: Timing, parameters: Parameters | None = None) -> float:
    parameters = parameters or fitted()
    busy = _busy_cycles(counts, timing, parameters)
    work = float(np.linalg.norm(list(busy.values()), parameters.pipes))
    running = np.linalg.norm([work, _latency_cycles(counts, timing, parameters)], parameters.mix)
    # A start is taken to last as many cycles on any GPU as it does on the H100.
    start = (parameters.overlapped if counts.overlapped else parameters.launch) * H100.megahertz
    return float(start + running) / timing.megahertz


def limits(
    counts: Counts, timing: Timing, parameters: Parameters | None = None
) -> dict[str, float]:
    """The microseconds that each resource would take alone, and those of the chains of latency."""
    parameters = parameters or fitted()
    cycles = _busy_cycles(counts, timing, parameters)
    cycles["latency"] = _latency_cycles(counts, timing, parameters)
    return {resource: value / timing.megahertz for resource, value in cycles.items()}


def _busy_cycles(counts: Counts, timing: Timing, costs: Parameters) -> dict[str, float]:
    """Of each resource of the busiest multiprocessor, and of those that the whole GPU shares."""
    moved_bytes = SECTOR_BYTES * (counts.sectors_read + costs.write * counts.sectors_written)
    of_all_blocks = {
        "issue": costs.issue * counts.issued + costs.block * counts.blocks,
        "integer": costs.integer * counts.integer + costs.half * counts.half,
        "special": costs.special * counts.special + costs.convert * counts.convert,
        "tensor": costs.tensor * (counts.macs_int8 + 2 * counts.macs_fp16) / timing.int8_macs,
        "shared": costs.shared * (counts.wavefronts + counts.shuffle + counts.lines),
        "port": moved_bytes / costs.port,
    }
    own_blocks = ceil(counts.blocks / timing.multiprocessors)
    busy = {name: cycles * own_blocks / counts.blocks for name, cycles in of_all_blocks.items()}
    busy["level2"] = moved_bytes / (timing.level2_bytes or costs.level2)
    if timing.dram_gbs:
        dram_bytes = SECTOR_BYTES * counts.dram_sectors
        busy["dram"] = dram_bytes * timing.megahertz / (1000 * timing.dram_gbs)
    return busy


def _latency_cycles(counts: Counts, timing: Timing, parameters: Parameters) -> float:
    chain = parameters.path * float(np.interp(parameters.memory, PATH_LATENCIES, counts.path))
    if counts.overlapped:
        chain *= parameters.hidden
    own_blocks = ceil(counts.blocks / timing.multiprocessors)
    waves = own_blocks / max(1, min(own_blocks, _resident_blocks(counts, timing)))
    # A last wave that is part empty counts as halfway between its fraction and a whole one.
    return chain * (waves + ceil(waves)) / 2


def _resident_blocks(counts: Counts, timing: Timing) -> int:
    """How many blocks a multiprocessor has room for."""
    threads = WARP_THREADS * counts.warps
    registers = threads * ceil(counts.registers / REGISTER_GRANULE) * REGISTER_GRANULE
    return min(
        timing.threads // threads,
        MULTIPROCESSOR_REGISTERS // registers,
        timing.shared_kib * 1024 // (counts.shared_bytes + RESERVED_SHARED_BYTES),
    )
