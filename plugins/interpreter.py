"""Runs launch plans in Triton's interpreter, with no GPU."""

import ctypes
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from math import prod
from typing import Any

import numpy as np
import onnx

from tokenrt.backends import CONFIDENCE
from tokenrt.bundle import GRAPH, Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.bundle.launch_plan import Addresses, Launch, LaunchPlan, TacticChoice
from tokenrt.errors import CLOSED, TokenrtError
from tokenrt.plugins.planner.joining import plan_graph
from tokenrt.plugins.planning import Kernel
from tokenrt.utils.subprocesses import in_child


class InterpretedLauncher:
    """TRITON_INTERPRET=1 must be set before Triton is imported. Addresses are in host memory."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        from triton.runtime.interpreter import interpreter_builder

        # These checks take a third of the time, and their results are only read in debug mode.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
        self.kernels = {kernel.name: kernel for kernel in kernels}

    def run(
        self,
        plan: LaunchPlan,
        choices: Sequence[TacticChoice],
        addresses: Addresses,
        batch: int,
        stream: int = 0,
    ) -> None:
        for launch, choice in plan.launches(choices, addresses.asked):
            values = [addresses.resolve(each, batch, choice.early) for each in launch.arguments]
            self.launch(launch, launch.programs(batch), values)

    def launch(self, launch: Launch, grid: tuple[int, ...], values: Sequence[int]) -> None:
        kernel, given = self.kernels[launch.kernel], iter(values)
        arguments = [kind and _argument(next(given), kind) for kind in kernel.parameters.values()]
        function = getattr(importlib.import_module(kernel.module), kernel.function)
        with np.errstate(all="ignore"):
            function[grid](*arguments, SM=0, **kernel.constants)


class InterpreterBackend:
    """Plans the bundle's whole graph again and runs it, since a bundle holds no kernel source."""

    def __init__(self, bundle: Bundle) -> None:
        if obstacle := whole_plan_obstacle(bundle):
            raise TokenrtError(f"BACKEND=interpreter cannot run {bundle.folder}: {obstacle}.")
        self.name = f"Triton {version('triton')}'s interpreter"
        model = onnx.load_from_string(bundle.read(GRAPH))
        sms = sorted({cubin.sm for cubin in bundle.compiled.cubins})
        compiled, plans = plan_graph(model, bundle.manifest.batch, sms)
        assert compiled.whole
        self.plan, self.kernels = compiled.plan(compiled.whole), list(plans.kernels.values())
        self.constants = bytes(plans.pool.content[slice(*compiled.whole.constants)])
        self.outputs: Sequence[str] = compiled.whole.outputs
        self.choices = fewest_programs(self.plan)

    def run(
        self, images: np.ndarray, outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Runs in a child process, since the interpreter patches Triton for the whole process."""
        if not self.constants:
            raise TokenrtError(CLOSED)
        names = outputs or [each for each in self.outputs if each != CONFIDENCE]
        asked = list(map(self.outputs.index, names))
        call = partial(
            interpret, self.plan, self.choices, self.kernels, self.constants, [images], asked
        )
        results = in_child(call, environment={"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"})
        return dict(zip(names, results, strict=True))

    def close(self) -> None:
        self.constants = b""


def fewest_programs(plan: LaunchPlan) -> list[TacticChoice]:
    """Chooses each step's tactic with the fewest programs, which is the quickest to interpret."""
    counts = [[sum(prod(each.programs(1)) for each in t) for t in step] for step in plan.steps]
    return [TacticChoice(int(np.argmin(each))) for each in counts]


def interpret(
    plan: LaunchPlan,
    choices: Sequence[TacticChoice],
    kernels: Iterable[Kernel],
    constants: bytes,
    inputs: Sequence[np.ndarray],
    asked: Sequence[int] = (0,),
) -> list[np.ndarray]:
    """Runs the plan. Memory starts as NaN, so that unwritten elements are noticed."""
    batch, inputs = len(inputs[0]), [np.ascontiguousarray(each) for each in inputs]
    outputs = [poisoned((batch, *port.stored_shape), port.dtype) for port in plan.outputs]
    workspace = poisoned((batch * plan.workspace,), "uint8")
    addresses = Addresses(
        [each.ctypes.data for each in inputs],
        plan.output_addresses([each.ctypes.data for each in outputs], asked),
        np.frombuffer(constants, np.uint8).ctypes.data,
        workspace.ctypes.data,
    )
    InterpretedLauncher(kernels).run(plan, choices, addresses, batch)
    return [outputs[at] for at in asked]


def poisoned(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An array with all bits set, which is NaN in a float type."""
    nbytes = prod(shape) * np.dtype(dtype).itemsize
    return np.full(nbytes, 0xFF, np.uint8).view(dtype).reshape(shape)


def _argument(value: int, kind: str) -> Any:
    """The interpreter takes a tensor's address and type, and never looks at its length."""
    import torch

    if not kind.startswith("*"):
        return value
    return torch.frombuffer((ctypes.c_byte * 4).from_address(value), dtype=getattr(torch, kind[1:]))
