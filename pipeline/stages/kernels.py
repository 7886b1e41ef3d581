"""A graph's launch plans, with their cubins and constants, as a bundle's files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from tokenrt.bundle import CONSTANTS
from tokenrt.bundle.launch_plan import Compiled
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.stages.convert import Converted
from tokenrt.plugins.planner.compiler import can_compile, compile_kernels
from tokenrt.plugins.planner.frames import frame_kernels
from tokenrt.utils.console import progress


@dataclass(frozen=True)
class Kernels:
    compiled: Compiled
    files: dict[str, bytes]
    notes: list[str]


def compile_graph(
    converted: Converted, batch: int, sms: Sequence[int], all_required: bool
) -> Kernels:
    from tokenrt.plugins.planner.joining import plan_graph  # it imports Triton

    unknown = [sm for sm in sms if not can_compile(sm)]
    notes = [f"This Triton cannot compile for SM {sm}; a newer one can." for sm in unknown]
    if notes and all_required:
        raise TokenrtError(notes[0])
    sms = [sm for sm in sms if sm not in unknown]
    compiled, plans = plan_graph(converted.model, batch, sms)
    for_frames = frame_kernels("mask" in [each.name for each in converted.model.graph.output])
    jobs = [*plans.jobs, *product(for_frames.values(), sms)]
    cubins = dict(progress(compile_kernels(jobs), "compiling", len(jobs)))
    for sm in sms:
        kernels = {cubin.kernel for cubin in cubins if cubin.sm == sm}
        for plan in compiled.plans:
            if not all(plan.tactics_within(kernels)):
                raise TokenrtError(
                    f"{plan.kind} needs more memory than SM {sm} has. Use PLUGINS=off."
                )
    files = {cubin.file: image for cubin, image in cubins.items()}
    frames = {job: kernel.name for job, kernel in for_frames.items()}
    compiled = replace(compiled, cubins=list(cubins), frame_kernels=frames)
    return Kernels(compiled, files | {CONSTANTS: bytes(plans.pool.content)}, notes)
