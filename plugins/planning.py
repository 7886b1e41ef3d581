"""Writing a launch plan: steps, their tactics, and the buffers between them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import version
from math import inf, prod
from pathlib import Path
from typing import Any, cast

import numpy as np

from tokenrt.bundle.launch_plan import Port, Space, aligned
from tokenrt.utils.files import digest

Constant = int | float | bool | tuple[int, ...]
Loads = tuple[float, float]

# The ranges of load that a tactic suits, in rows for each multiprocessor. Shapes were timed at 1.5
# (CeiT at batch 1 on an H100), at 25 (the same on 8 multiprocessors) and at 95 (batch 64).
IDLE, BUSY, FULL = (0, 9), (9, 50), (50, inf)
LOADED, ANY = (9, inf), (0, inf)


@dataclass(frozen=True)
class Kernel:
    """A Triton function with everything that it is specialised on, except the GPU."""

    module: str
    function: str
    parameters: dict[str, str | None]  # `*float16`, `int32`; None for a pointer that is left out
    constants: dict[str, Constant]
    warps: int
    stages: int
    compiled_as: int | None = None  # another SM, whose PTX is then assembled for the real one
    holds_operands: bool = False  # keep the loop-invariant operands of its products in registers

    @cached_property
    def name(self) -> str:
        shape = (self.warps, self.stages, self.compiled_as, self.holds_operands)
        specialised = (self.module, self.parameters, self.constants, shape)
        return f"{self.function}-{digest(specialised, _sources())[:10]}"


@dataclass(frozen=True, eq=False)
class Buffer:
    space: Space
    dtype: str
    elements: int = 0  # for each image
    place: int = 0  # an input's or output's index, or a constant's byte offset in the pool

    @property
    def nbytes(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class View:
    """(rows, width) elements of each image in a buffer, with stride `row` and offset `start`."""

    buffer: Buffer
    rows: int = 1
    width: int = 1
    row: int = 1
    start: int = 0

    @classmethod
    def whole(cls, space: Space, port: Port, place: int = 0) -> "View":
        elements, row = prod(port.stored_shape), port.stored_shape[-1]
        width = port.shape[0] if port.is_map else row
        return cls(Buffer(space, port.dtype, elements, place), elements // row, width, row)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def image(self) -> int:
        return self.buffer.elements

    def lines(self, first: int, count: int) -> "View":
        return replace(self, rows=count, start=self.start + first * self.row)

    def columns(self, first: int, count: int) -> "View":
        return replace(self, width=count, start=self.start + first)


BATCH, EARLY = (View(Buffer(space, "int32")) for space in ("batch", "early"))


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    grid: tuple[int, int]
    rows: int
    arguments: tuple[View, ...]

    def compiled_with(self, **settings: Any) -> "Call":
        return replace(self, kernel=replace(self.kernel, **settings))


@dataclass(frozen=True)
class Tactic:
    calls: Sequence[Call]
    loads: Loads = ANY
    shared_bytes: int = 0  # an estimate; the tactic is left out on a GPU that has less
    only_sm: int | None = None  # the one GPU that it is made for


@dataclass(frozen=True)
class Step:
    rows: int  # for each image: the work that decides which tactics suit a GPU
    tactics: Sequence[Tactic]  # the one most likely to be fastest comes first
    only_if: tuple[View, bool] | None = None  # runs only if this output is (or is not) asked for


class ConstantPool:
    """A bundle's constants.bin. Plans that cover the same layers share their constants."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._places: dict[str, int] = {}

    def add(self, array: np.ndarray) -> Buffer:
        data = array.tobytes()
        place = self._places.setdefault(digest(data), len(self.content))
        if place == len(self.content):
            self.content += data.ljust(aligned(len(data)), b"\0")
        return Buffer("constants", array.dtype.name, array.size, place)


@dataclass
class Planner:
    pool: ConstantPool
    steps: list[Step] = field(default_factory=list)
    batch: int = 1  # the largest batch; some tile shapes are fitted to it
    # Keyed by a LeFF's output. Called with (position, kept), each function makes that LeFF also
    # write `class token + position` to `kept`.
    class_token_keepers: dict[Buffer, Callable[[View, View], None]] = field(default_factory=dict)

    def constant(self, array: np.ndarray) -> View:
        return View(self.pool.add(array))

    def scratch(self, rows: int, width: int, dtype: str = "float16") -> View:
        return View(Buffer("workspace", dtype, rows * width), rows, width, width)


def call(
    source: str,
    grid: tuple[int, int],
    arguments: Mapping[str, View | None],
    warps: int = 4,
    stages: int = 2,
    **constants: Constant,
) -> Call:
    """`source` is `module:function` below `plugins`; `arguments` are in its parameters' order.

    If BATCH is an argument, grid[1] is the rows in one image. Each program then computes ROWS rows,
    which may span images.
    """
    module, function = source.split(":")
    arguments = {**arguments, "early": EARLY}
    types = {name: _parameter_type(view) if view else None for name, view in arguments.items()}
    kernel = Kernel(f"{__package__}.{module}", function, types, constants, warps, stages)
    rows = cast(int, constants["ROWS"]) if BATCH in arguments.values() else 0
    return Call(kernel, grid, rows, tuple(view for view in arguments.values() if view))


def _parameter_type(view: View) -> str:
    return view.dtype if view in (BATCH, EARLY) else f"*{view.dtype}"


def chained(firsts: Sequence[Tactic], seconds: Sequence[Tactic]) -> list[Tactic]:
    """Merges two steps, pairing the tactics that have a load and a GPU in common."""
    pairs = []
    for first, second in itertools.product(firsts, seconds):
        low, high = max(first.loads[0], second.loads[0]), min(first.loads[1], second.loads[1])
        sms = {first.only_sm, second.only_sm} - {None}
        if low < high and len(sms) <= 1:
            calls = [*first.calls, *second.calls]
            shared_bytes = max(first.shared_bytes, second.shared_bytes)
            pairs.append(Tactic(calls, (low, high), shared_bytes, next(iter(sms), None)))
    return pairs


def tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()


def powers_of_two(length: int) -> tuple[int, ...]:
    """The powers of two that add up to `length`, largest first."""
    return tuple(1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1)


def dividing(length: int, largest: int) -> int:
    """The largest power of two, up to `largest`, that divides `length`."""
    return min(length & -length, largest)


@cache
def _sources() -> str:
    """A hash of every file that holds Triton code, since any kernel may call into any of them."""
    texts = (file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return digest(version("triton"), *(text for text in texts if b"\nimport triton" in text))
