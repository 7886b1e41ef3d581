"""A plan with its constants and workspace on the GPU. The context must be current."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import ceil
from statistics import median

import numpy as np

from tokenrt.bundle.launch_plan import Addresses, LaunchPlan, TacticChoice
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.launcher import Launcher
from tokenrt.cuda.operations import Download, Upload
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import CudaGraph, microseconds, synchronise

# All three are in microseconds.
SHORTEST_GRAPH = 100  # a shorter plan is repeated in its graph, or launch overhead would dominate
SAMPLE = 1000  # one sample is enough replays to take this long
LONG_RUN = 20_000  # a plan that takes this long is timed only once
SAMPLES = 3


class ResidentPlan:
    def __init__(
        self, plan: LaunchPlan, launcher: Launcher, constants: bytes, batch: int, stream: int
    ) -> None:
        self.plan, self.launcher, self.stream = plan, launcher, stream
        self._resources = Resources()
        self._constants = self._resources.upload(constants, stream)
        self._workspace = self._resources.device_memory(batch * plan.workspace)

    def close(self) -> None:
        self._resources.close()

    def enqueue(
        self,
        choices: Sequence[TacticChoice],
        inputs: Sequence[int],
        outputs: Sequence[int],
        batch: int,
    ) -> None:
        addresses = Addresses(inputs, outputs, self._constants, self._workspace)
        self.launcher.run(self.plan, choices, addresses, batch, self.stream)


class TimedPlan(ResidentPlan):
    """A plan with inputs and outputs of its own, to be checked and timed with any tactics."""

    def __init__(
        self,
        plan: LaunchPlan,
        launcher: Launcher,
        constants: bytes,
        inputs: Sequence[np.ndarray],
        stream: int,
    ) -> None:
        self.batch = len(inputs[0])
        super().__init__(plan, launcher, constants, self.batch, stream)
        self._inputs = [self._resources.upload(each.tobytes(), stream) for each in inputs]
        self._outputs = [
            self._resources.device_memory(self.batch * port.nbytes) for port in plan.outputs
        ]
        self.timed_seconds = 0.0  # the GPU time that `microseconds` has used so far

    def run(
        self,
        choices: Sequence[TacticChoice],
        asked: Collection[int] = (0,),
        inputs: Sequence[np.ndarray] = (),
    ) -> list[np.ndarray]:
        """Return the `asked` outputs in their stored layout. `inputs` overwrite the first images.

        The outputs and the workspace start as NaN, to expose anything that is left unwritten.
        """
        batch, ports = len(inputs[0]) if inputs else self.batch, self.plan.outputs
        given = [np.ascontiguousarray(each) for each in inputs]
        for address, array in zip(self._inputs, given, strict=False):
            Upload(address, array.ctypes.data, array.nbytes).enqueue(self.stream)
        sizes = (self.plan.workspace, *(port.nbytes for port in ports))
        for address, size in zip((self._workspace, *self._outputs), sizes, strict=True):
            if size:
                call(driver().cuMemsetD8Async, address, 0xFF, batch * size, self.stream)
        results = [np.empty((batch, *ports[at].stored_shape), ports[at].dtype) for at in asked]
        # Use a graph, since separate launches from Python are too far apart to overlap.
        outputs = self.plan.output_addresses(self._outputs, asked)
        enqueue = partial(self.enqueue, choices, self._inputs, outputs, batch)
        with closing(CudaGraph(enqueue, self.stream)) as graph:
            graph()
            for at, result in zip(asked, results, strict=True):
                Download(result.ctypes.data, self._outputs[at], result.nbytes).enqueue(self.stream)
            synchronise(self.stream)
        return results

    def graph(
        self, choices: Sequence[TacticChoice], repeats: int = 1, step: int | None = None
    ) -> CudaGraph:
        """Capture the plan without its optional outputs, or only `step`, given its one choice."""
        plan, outputs = self.plan, self.plan.output_addresses(self._outputs, ())
        if step is not None:
            plan, outputs = replace(plan, steps=(plan.steps[step],), conditions=()), self._outputs
        addresses = Addresses(self._inputs, outputs, self._constants, self._workspace)

        def enqueue() -> None:
            for _ in range(repeats):
                self.launcher.run(plan, choices, addresses, self.batch, self.stream)

        return CudaGraph(enqueue, self.stream)

    def microseconds(self, choices: Sequence[TacticChoice], step: int | None = None) -> float:
        """The time of one run of the plan, or of `step`. Slower plans get fewer replays."""
        with closing(self.graph(choices, 1, step)) as graph:
            first = self._timed(graph, 1)  # it also uploads the graph, so it is only an estimate
            if first >= LONG_RUN:
                return first
            if first >= SHORTEST_GRAPH:
                return self._sampled(graph, first)
        repeats = ceil(SHORTEST_GRAPH / max(first, 1))
        with closing(self.graph(choices, repeats, step)) as graph:
            return self._sampled(graph, self._timed(graph, 1)) / repeats

    def _sampled(self, graph: CudaGraph, estimate: float) -> float:
        replays = ceil(SAMPLE / max(estimate, SHORTEST_GRAPH))
        return median(self._timed(graph, replays) for _ in range(SAMPLES))

    def _timed(self, graph: CudaGraph, replays: int) -> float:
        time = microseconds(graph, self.stream, replays)
        self.timed_seconds += time * replays / 1e6
        return time
