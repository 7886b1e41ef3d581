"""A launch plan is plain data. Sizes and grids are for one image; the batch multiplies them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

import numpy as np

ALIGNMENT = 256
OVERLAP_SM = 90  # programmatic dependent launch

Space = Literal["input", "output", "constants", "workspace", "batch", "early"]


class Argument(NamedTuple):
    """A pointer; or the batch's size; or whether the next launch may start early."""

    space: Space
    place: int = 0  # an input's or output's index, or a workspace offset that the batch multiplies
    offset: int = 0  # bytes added to the address


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int]
    arguments: tuple[Argument, ...]
    rows: int = 0  # if set, grid[1] is each image's rows, and a program takes this many

    @property
    def function(self) -> str:
        """The kernel's name in the source, without the hash of what it is specialised on."""
        return self.kernel.rpartition("-")[0]

    def programs(self, batch: int) -> tuple[int, int, int]:
        across, down = self.grid
        if self.rows:  # all on the first axis: the others end at 65,535
            return across * -(-down * batch // self.rows), 1, 1
        return across, down, batch


LaunchTactic = tuple[Launch, ...]
# A step's tactics all give the same result. The one most likely to be fastest comes first.
LaunchStep = tuple[LaunchTactic, ...]


class TacticChoice(NamedTuple):
    tactic: int
    early: bool = True  # the next launch may start as this one does, and not only as it ends
    overlaps: bool = True  # this one may itself start before the launch before it has ended


class Condition(NamedTuple):
    """A step that runs only if the caller asks for an output, or only if it does not."""

    step: int
    output: int
    is_asked: bool


@dataclass(frozen=True)
class Port:
    """An input or output.

    FP16 or INT8 of three axes is a map, (channels, height, width). It is stored channel-last, with
    its channels padded to a multiple of 8, as TensorRT's HWC8 is.
    """

    shape: tuple[int, ...]
    dtype: str = "float16"

    @property
    def is_map(self) -> bool:
        return len(self.shape) == 3 and self.dtype in ("float16", "int8")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], -(-self.shape[0] // 8) * 8) if self.is_map else self.shape

    @property
    def nbytes(self) -> int:
        return prod(self.stored_shape) * np.dtype(self.dtype).itemsize

    def stored(self, batch: np.ndarray) -> np.ndarray:
        """A batch as a kernel reads it. A map's padding is not zero, so that reading it shows."""
        if self.is_map:
            padding = ((0, 0),) * 3 + ((0, self.stored_shape[2] - self.shape[0]),)
            batch = np.pad(batch.transpose(0, 2, 3, 1), padding, constant_values=100)
        return np.ascontiguousarray(batch, self.dtype)

    def named(self, batch: np.ndarray) -> np.ndarray:
        """A stored batch in the graph's own shape."""
        return batch[..., : self.shape[0]].transpose(0, 3, 1, 2) if self.is_map else batch


@dataclass(frozen=True)
class LaunchPlan:
    id: int  # made from the content, so that plans of different bundles cannot be confused
    kind: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    workspace: int
    steps: tuple[LaunchStep, ...]
    conditions: tuple[Condition, ...] = ()

    @property
    def optional_outputs(self) -> set[int]:
        return {each.output for each in self.conditions}

    def output_addresses(self, addresses: Sequence[int], asked: Collection[int]) -> list[int]:
        """An optional output that is not asked for gets 0, so that its step is skipped."""
        unasked = self.optional_outputs - set(asked)
        return [0 if at in unasked else address for at, address in enumerate(addresses)]

    def tactics_within(self, kernels: Collection[str]) -> list[list[int]]:
        """For each step, the tactics that need only these kernels."""
        return [
            [at for at, tactic in enumerate(step) if all(each.kernel in kernels for each in tactic)]
            for step in self.steps
        ]

    def launches(
        self, choices: Sequence[TacticChoice], asked: Collection[int] = ()
    ) -> Iterator[tuple[Launch, TacticChoice]]:
        """`asked` are the optional outputs that are wanted."""
        skipped = self.skipped_steps(asked)
        for at, (step, choice) in enumerate(zip(self.steps, choices, strict=True)):
            if at not in skipped:
                yield from ((launch, choice) for launch in step[choice.tactic])

    def kernels_of(self, choices: Sequence[TacticChoice]) -> set[str]:
        chosen = (step[choice.tactic] for step, choice in zip(self.steps, choices, strict=True))
        return {launch.kernel for tactic in chosen for launch in tactic}

    @property
    def launch_counts(self) -> tuple[int, int]:
        """The fewest and the most, over all choices."""
        steps = (step for at, step in enumerate(self.steps) if at not in self.skipped_steps(()))
        lengths = [list(map(len, step)) for step in steps]
        return sum(map(min, lengths)), sum(map(max, lengths))

    def skipped_steps(self, asked: Collection[int]) -> set[int]:
        return {each.step for each in self.conditions if (each.output in asked) != each.is_asked}


class PlannedOp(NamedTuple):
    name: str
    steps: int  # how many of the plan's steps it has
    covers: tuple[str, ...]  # the layers and the fused nodes whose work it does

    @property
    def title(self) -> str:
        return self.name.split("@")[0] or self.name.lstrip("@")


@dataclass(frozen=True)
class Join:
    """Neighbouring nodes of the graph, and the plan that does their work."""

    nodes: tuple[str, ...]
    plan: int
    inputs: tuple[str, ...] = ()  # the graph's tensors; format 1 leaves them to its one node
    outputs: tuple[str, ...] = ()
    constants: tuple[int, int] = (0, 0)  # bytes of constants.bin
    ops: tuple[PlannedOp, ...] = ()  # in the order of their steps; not stored before 0.5.0

    def steps_by_op(self) -> Iterator[tuple[PlannedOp, range]]:
        first = 0
        for op in self.ops:
            yield op, range(first, first + op.steps)
            first += op.steps


@dataclass(frozen=True)
class Cubin:
    kernel: str
    sm: int
    entry: str
    threads: int
    shared_bytes: int
    registers: int

    @property
    def file(self) -> str:
        return f"kernels/{self.kernel}.sm{self.sm}.cubin"


@dataclass(frozen=True)
class Compiled:
    """A bundle's plans.json."""

    plans: list[LaunchPlan] = field(default_factory=list)
    plugins: list[Join] = field(default_factory=list)  # each is one node for TensorRT
    whole: Join | None = None  # from pixels to logits
    cubins: list[Cubin] = field(default_factory=list)
    frame_kernels: dict[str, str] = field(default_factory=dict)  # their names, by their job

    def plan(self, join: Join) -> LaunchPlan:
        return next(plan for plan in self.plans if plan.id == join.plan)

    @property
    def kinds(self) -> list[str]:
        return sorted({self.plan(join).kind for join in self.plugins})

    def cubins_for(self, sm: int) -> list[Cubin]:
        fitting = best_sm({cubin.sm for cubin in self.cubins}, sm)
        return [cubin for cubin in self.cubins if cubin.sm == fitting]


@dataclass(frozen=True)
class Addresses:
    inputs: Sequence[int]
    outputs: Sequence[int]  # 0 for an optional one that is not asked for
    constants: int
    workspace: int

    @property
    def asked(self) -> set[int]:
        return {at for at, address in enumerate(self.outputs) if address}

    def resolve(self, argument: Argument, batch: int, early: bool) -> int:
        match argument.space:
            case "input":
                return self.inputs[argument.place] + argument.offset
            case "output":
                return self.outputs[argument.place] + argument.offset
            case "constants":
                return self.constants + argument.offset
            case "workspace":
                return self.workspace + argument.place * batch + argument.offset
            case "batch":
                return batch
            case "early":
                return int(early)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def best_sm(available: set[int], sm: int) -> int | None:
    """A cubin runs on later GPUs of its family only below SM 90, and never to or from Orin."""
    family = {80, 86, 89}
    fitting = {each for each in available if each == sm or (each < sm and {each, sm} <= family)}
    return max(fitting, default=None)
