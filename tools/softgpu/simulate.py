"""`make simulate BUNDLE=... BOARD=orin-nano`: a bundle's simulated time, layer by layer."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated

import onnx
import typer

from tokenrt.bundle import GRAPH, PROBE, Bundle, open_bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.bundle.launch_plan import TacticChoice
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.frames.operations import FrameOperations
from tokenrt.cuda.frames.rehearsal import Rehearsal
from tokenrt.cuda.launcher import Launcher
from tokenrt.cuda.resident import TimedPlan
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context, synchronise
from tokenrt.errors import TokenrtError
from tokenrt.plugins.planner.compiler import compile_kernels
from tokenrt.plugins.planner.frames import frame_kernels
from tokenrt.plugins.planner.joining import plan_graph
from tokenrt.utils.subprocesses import in_child
from tokenrt.utils.tables import Table
from tools.softgpu.boards import BOARDS, Board, Timing, find_board
from tools.softgpu.environment import environment
from tools.softgpu.fit import read_errors
from tools.softgpu.time_model import Counts, limits, microseconds, read_profile

FRAME = (1080, 1920, 4)
# What each of the time model's resources is called in the table.
RESOURCES = {
    "issue": "instructions",
    "integer": "instructions",
    "special": "exp and conversions",
    "tensor": "tensor cores",
    "shared": "shared memory",
    "port": "L2 cache",
    "level2": "L2 cache",
    "dram": "DRAM",
    "latency": "latency",
}

Launches = list[Counts]


@dataclass(frozen=True)
class Simulation:
    layers: dict[str, Launches]  # in the order in which they run
    frame: dict[str, Launches]  # by kernel
    is_current: bool  # the bundle's own kernels are those that were simulated


def simulate(bundle: Bundle, board: Board) -> Simulation:
    if not board.timing:
        known = ", ".join(name for name, each in BOARDS.items() if each.timing)
        raise TokenrtError(f"There is no time model of {board.name}. Choose from {known}.")
    if obstacle := whole_plan_obstacle(bundle):
        raise TokenrtError(f"Only our own kernels are simulated, and {bundle.folder}: {obstacle}.")
    call = partial(_simulate_here, bundle, board.sm, board.timing)
    return in_child(call, environment=_child_environment(board))


def _child_environment(board: Board) -> dict[str, str]:
    variables, checkout = environment(board.name), Path(__file__).parents[2]
    paths = [str(checkout), *filter(None, [variables.get("PYTHONPATH")])]
    return variables | {"PYTHONPATH": os.pathsep.join(paths)}


def _simulate_here(bundle: Bundle, sm: int, timing: Timing) -> Simulation:
    """The plan is made again: the software GPU needs the kernels' PTX, which no bundle holds."""
    batch, graph = bundle.manifest.batch, onnx.load_from_string(bundle.read(GRAPH))
    compiled, plans = plan_graph(graph, batch, [sm])
    assert compiled.whole
    plan = compiled.plan(compiled.whole)
    constants = bytes(plans.pool.content[slice(*compiled.whole.constants)])
    images = Probe.decode(bundle.read(PROBE)).images[:1].repeat(batch, 0)
    for_frames = frame_kernels(bundle.manifest.task == "segmentation")
    launcher = Launcher(compile_kernels([*plans.jobs, *((k, sm) for k in for_frames.values())]))
    if not timing.dram_gbs:  # with no cache to follow, one block stands for all
        os.environ["SOFTGPU_SAMPLE"] = "1"
    with cuda_context(), closing(Resources()) as resources:
        stream = resources.stream()
        steps = _fastest_steps(TimedPlan(plan, launcher, constants, [images], stream), timing)
        names = {job: kernel.name for job, kernel in for_frames.items()}
        rehearsal = Rehearsal(
            FrameOperations(launcher, names, stream), bundle.manifest, FRAME, stream
        )
        operations = rehearsal.operations(is_tinted=True, is_mapped=True)
        launches = _counted(lambda: [each.enqueue(stream) for each in operations], stream)
    layers, frame = dict[str, Launches](), dict[str, Launches]()
    titles = [op.title for op, own in compiled.whole.steps_by_op() for _ in own]
    for at, counts in steps.items():
        layers.setdefault(titles[at], []).extend(counts)
    for each in launches:
        frame.setdefault(each.kernel, []).append(each)
    return Simulation(layers, frame, bundle.compiled.frame_kernels == names)


def _fastest_steps(chain: TimedPlan, timing: Timing) -> dict[int, Launches]:
    """Each step takes its fastest tactic. The plan is then run so, since the cache links them."""
    usable = chain.plan.tactics_within(chain.launcher.kernels)
    times: list[dict[int, float]] = [{} for _ in usable]
    for turn in range(max(map(len, usable))):
        tactics = [each[turn % len(each)] for each in usable]
        for at, launches in _counted_steps(chain, tactics).items():
            times[at].setdefault(tactics[at], time_of(launches, timing))
    fastest = [
        min(own, key=own.__getitem__, default=each[0])
        for own, each in zip(times, usable, strict=True)
    ]
    return _counted_steps(chain, fastest)


def _counted_steps(chain: TimedPlan, tactics: Sequence[int]) -> dict[int, Launches]:
    with closing(chain.graph([TacticChoice(each) for each in tactics])) as graph:
        launches = iter(_counted(graph, chain.stream))
    plan = chain.plan
    return {
        at: [next(launches) for _ in plan.steps[at][tactic]]
        for at, tactic in enumerate(tactics)
        if at not in plan.skipped_steps(())
    }


def _counted(enqueue: Callable[[], object], stream: int) -> Launches:
    with tempfile.NamedTemporaryFile() as profile:
        os.environ["SOFTGPU_PROFILE"] = profile.name
        enqueue()
        synchronise(stream)
        del os.environ["SOFTGPU_PROFILE"]
        return read_profile(profile.name)


def time_of(launches: Launches, timing: Timing) -> float:
    return sum(microseconds(each, timing) for each in launches)


def report(bundle: Bundle, board: Board, simulation: Simulation) -> str:
    timing, manifest = board.timing, bundle.manifest
    assert timing
    rows = [_row(name, launches, timing) for name, launches in simulation.layers.items()]
    every = [each for launches in simulation.layers.values() for each in launches]
    method = "Each layer has the tactics that the time model likes best. Copies are left out."
    lines = [
        Table(f"{manifest.describe()}, simulated on {board.name}", method, rows).markdown(),
        f"Simulated, not measured: {time_of(every, timing):,.0f} us for a batch of "
        f"{manifest.batch}, in {len(every)} launches.",
        *(
            f"A 1080p BGRx frame's {kernel} adds {time_of(launches, timing):,.0f} us."
            for kernel, launches in simulation.frame.items()
        ),
        "",
        "The model's error, on kernels that were timed on an H100 and that its fit did not see:",
        *(f"  {error}" for error in read_errors()),
        "No Jetson's timing is in the fit, so for an Orin the error may be larger.",
    ]
    if not simulation.is_current:
        lines.append("These are today's kernels. Run `make engine` again to get them.")
    return "\n".join(lines)


def _row(layer: str, launches: Launches, timing: Timing) -> dict[str, object]:
    busy: Counter[str] = Counter()
    for each in launches:
        busy.update(limits(each, timing))
    return {
        "layer": layer,
        "kernels": ", ".join(each.kernel for each in launches),
        "us": time_of(launches, timing),
        "held by": RESOURCES[busy.most_common(1)[0][0]],
    }


def main(
    bundle: Annotated[Path, typer.Argument(help="A bundle at FP16 or INT8, for any TARGET.")],
    board: Annotated[str, typer.Option(help="orin-nano, agx-orin or h100.")] = "orin-nano",
) -> None:
    """Print a bundle's simulated time by layer, with the time model's error."""
    try:
        opened, found = open_bundle(bundle), find_board(board)
        print(report(opened, found, simulate(opened, found)))
    except TokenrtError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    # By the module's own name, since a child cannot find a function of `__main__`.
    typer.run(import_module("tools.softgpu.simulate").main)
