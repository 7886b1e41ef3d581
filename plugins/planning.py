"""Writing a launch plan: kernels with their arguments, and the workspace between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tokenrt.files import digest
from tokenrt.kernels.plan import FusedNode, Launch, LaunchPlan, Pointer, aligned, constant_offsets

Constant = int | float | bool


@dataclass(frozen=True)
class Kernel:
    """A Triton function with all that it is specialised on."""

    module: str
    function: str
    pointers: dict[str, str | None]  # each one's type; None for one that is left out
    constants: dict[str, Constant]
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.function}-{digest(vars(self), _sources())[:10]}"


@dataclass(frozen=True)
class Buffer:
    pointer: Pointer
    dtype: str


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    launch: Launch


@dataclass(frozen=True)
class Compilable:
    plan: LaunchPlan
    kernels: dict[str, Kernel]


class Planner:
    def __init__(self, node: FusedNode) -> None:
        self.node = node
        self.inputs = [
            Buffer(Pointer("input", at), "float16") for at in range(len(node.input_shapes))
        ]
        self.output = Buffer(Pointer("output"), "float16")
        self._workspace = 0

    def constant(self, name: str) -> Buffer | None:
        if name not in self.node.constants:
            return None
        offset = constant_offsets(self.node.constants)[name]
        return Buffer(Pointer("constants", offset), self.node.constants[name].dtype.name)

    def layer(self, role: str) -> dict[str, Buffer | None]:
        """A linear layer's arguments. The two scales exist only in INT8."""
        parts = ("weight", "bias", "input_scale", "weight_scale")
        return {part: self.constant(f"{role}.{part}") for part in parts}

    def scratch(self, elements: int, dtype: str) -> Buffer:
        """Workspace of this many elements for each image."""
        buffer = Buffer(Pointer("workspace", self._workspace), dtype)
        self._workspace += aligned(elements * np.dtype(dtype).itemsize)
        return buffer

    def finish(self, output_shape: Sequence[int], tactics: Sequence[Sequence[Call]]) -> Compilable:
        launches = dict.fromkeys(tuple(call.launch for call in calls) for calls in tactics)
        shapes = tuple(self.node.input_shapes)
        plan = LaunchPlan(
            self.node.kind, shapes, tuple(output_shape), self._workspace, tuple(launches)
        )
        return Compilable(
            plan, {call.kernel.name: call.kernel for calls in tactics for call in calls}
        )


def call(
    source: str,
    grid: tuple[int, int],
    buffers: dict[str, Buffer | None],
    warps: int = 4,
    stages: int = 2,
    **constants: Constant,
) -> Call:
    """`source` is `module:function`, and `buffers` are in the order of its parameters."""
    module, function = source.split(":")
    pointers = {name: buffer.dtype if buffer else None for name, buffer in buffers.items()}
    kernel = Kernel(module, function, pointers, constants, warps, stages)
    arguments = tuple(buffer.pointer for buffer in buffers.values() if buffer)
    return Call(kernel, Launch(kernel.name, grid, arguments))


def tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()


def dividing(length: int, largest: int) -> int:
    """The largest power of two, up to `largest`, that divides `length`."""
    return min(length & -length, largest)


@cache
def _sources() -> str:
    files = sorted(Path(__file__).parent.rglob("*kernels.py"))
    return digest(version("triton"), *(file.read_bytes() for file in files))
