"""Runs launch plans on PyTorch tensors, so that they can be checked against PyTorch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Join, LaunchPlan, LaunchStep, Port, TacticChoice
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.cuda.gpu import find_gpu
from tokenrt.cuda.launcher import Launcher
from tokenrt.cuda.resident import TimedPlan
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context
from tokenrt.errors import TokenrtError
from tokenrt.plugins.planner.compiler import compile_kernels
from tokenrt.plugins.planner.launch_plans import Plans
from tokenrt.plugins.planning import Kernel
from tokenrt.plugins.standard.graph import MatchedOp, StoredTensor

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Device:
    name: str
    torch_name: str  # where PyTorch computes the reference
    sms: tuple[int, ...]  # the SMs whose tactics it runs
    load: Callable[[Collection[Kernel]], Any]  # gives a launcher
    # Takes (plan, choices, launcher, constants, inputs, output indices), and returns those outputs.
    run: Callable[[LaunchPlan, Sequence[TacticChoice], Any, bytes, Arrays, Sequence[int]], Arrays]


def open_gpu() -> Device:
    gpu = find_gpu()
    if gpu.sm not in ARCHITECTURES:
        raise TokenrtError(f"There are no kernels for {gpu.name}, SM {gpu.sm}.")
    return Device(
        f"{gpu.name} (SM {gpu.sm}, CUDA {gpu.cuda})",
        "cuda" if torch.cuda.is_available() else "cpu",
        (gpu.sm,),
        lambda kernels: Launcher(compile_kernels([(each, gpu.sm) for each in kernels])),
        _run_on_gpu,
    )


def _run_on_gpu(
    plan: LaunchPlan,
    choices: Sequence[TacticChoice],
    launcher: Launcher,
    constants: bytes,
    inputs: Arrays,
    asked: Sequence[int],
) -> Arrays:
    with (
        cuda_context(),
        closing(Resources()) as resources,
        closing(TimedPlan(plan, launcher, constants, inputs, resources.stream())) as chain,
    ):
        return chain.run(choices, asked)


def plan_alone(plans: Plans, node: FusedNode) -> Join:
    inputs = {f"input{at}": port for at, port in enumerate(node.inputs)}
    outputs = {f"output{at}": port for at, port in enumerate((node.output, *node.more_outputs))}
    reads = [StoredTensor(each, each) for each in inputs]
    join = plans.join([MatchedOp(node.kind, node, reads, list(outputs), [])], inputs, outputs)
    assert join
    return join


class TorchOp:
    """One node's plan."""

    def __init__(self, device: Device, launcher: Any, plans: Plans, join: Join) -> None:
        self.device, self.launcher, self.plan = device, launcher, plans.plans[join.plan]
        self.constants = bytes(plans.pool.content[slice(*join.constants)])

    def every_tactic(self) -> Iterator[list[TacticChoice]]:
        """Yields enough lists of choices for every step to run each of its kernels."""
        usable = self.plan.tactics_within(self.launcher.kernels)
        covering = list(map(_covering, self.plan.steps, usable))
        for at in range(max(map(len, covering))):
            yield [TacticChoice(tactics[at % len(tactics)]) for tactics in covering]

    def __call__(self, inputs: list[Tensor], choices: Sequence[TacticChoice]) -> Tensor:
        return self.outputs(inputs, choices)[0]

    def outputs(
        self, inputs: list[Tensor], choices: Sequence[TacticChoice], asked: int = 1
    ) -> list[Tensor]:
        """The first `asked` outputs. Memory starts with all bits set, so unwritten values show."""
        plan, arrays = self.plan, (each.cpu().numpy() for each in inputs)
        stored = list(map(Port.stored, plan.inputs, arrays))
        made = self.device.run(plan, choices, self.launcher, self.constants, stored, range(asked))
        named = map(Port.named, plan.outputs, made)
        return [torch.from_numpy(each).to(self.device.torch_name) for each in named]


def _covering(step: LaunchStep, usable: list[int]) -> list[int]:
    """The tactics that have a kernel which no earlier one has."""
    seen, found = set[str](), []
    for tactic in usable:
        kernels = {launch.kernel for launch in step[tactic]}
        if not kernels <= seen:
            found.append(tactic)
        seen |= kernels
    return found
