"""The kernels of a format 1 bundle, as today's plans: each fused node is a plan of one step."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

import tokenrt.bundle.launch_plan as launch_plan
from tokenrt.errors import TokenrtError


# A plan's id was a hash of its repr, so these three keep their names and fields.
@dataclass(frozen=True)
class Pointer:
    space: Literal["input", "output", "constants", "workspace"]
    place: int


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int]
    arguments: tuple[Pointer, ...]


@dataclass(frozen=True)
class LaunchPlan:
    kind: str
    input_shapes: tuple[tuple[int, ...], ...]
    output_shape: tuple[int, ...]
    workspace: int
    tactics: tuple[tuple[Launch, ...], ...]


@dataclass(frozen=True)
class _Manifest:
    fused: dict[str, int]
    plans: list[LaunchPlan]
    cubins: list[launch_plan.Cubin]


def read_compiled(manifest: bytes) -> launch_plan.Compiled:
    stored = msgspec.json.decode(manifest, type=_Manifest)
    plans = list(map(_migrated, stored.plans))
    if not set(stored.fused.values()) <= {each.id for each in plans}:
        raise TokenrtError("a launch plan is missing or changed")
    joins = [launch_plan.Join((name,), key) for name, key in stored.fused.items()]
    return launch_plan.Compiled(plans, joins, None, stored.cubins)


def pack_constants(constants: Mapping[str, np.ndarray]) -> bytes:
    """A node's own constants, by name, each with its first axis last."""
    arrays = (np.moveaxis(np.atleast_1d(constants[name]), 0, -1) for name in sorted(constants))
    return b"".join(
        each.tobytes().ljust(launch_plan.aligned(each.nbytes), b"\0") for each in arrays
    )


def _migrated(old: LaunchPlan) -> launch_plan.LaunchPlan:
    def argument(pointer: Pointer) -> launch_plan.Argument:
        if pointer.space == "constants":
            return launch_plan.Argument("constants", offset=pointer.place)
        return launch_plan.Argument(pointer.space, pointer.place)

    step = tuple(
        tuple(
            launch_plan.Launch(each.kernel, each.grid, tuple(map(argument, each.arguments)))
            for each in tactic
        )
        for tactic in old.tactics
    )
    return launch_plan.LaunchPlan(
        zlib.crc32(repr(old).encode()) >> 1,
        old.kind,
        tuple(map(launch_plan.Port, old.input_shapes)),
        (launch_plan.Port(old.output_shape),),
        old.workspace,
        (step,),
    )
