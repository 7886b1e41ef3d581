"""A whole network on our own kernels. Of NVIDIA's software it needs only the driver."""

from collections.abc import Sequence

from tokenrt.backends.replaying import ReplayingBackend
from tokenrt.bundle import Bundle
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.launch_plan import TacticChoice
from tokenrt.cuda.launcher import load_kernels
from tokenrt.cuda.resident import ResidentPlan


class CudaBackend(ReplayingBackend):
    def __init__(self, bundle: Bundle, sm: int, choices: Sequence[TacticChoice], name: str) -> None:
        whole, batch = bundle.compiled.whole, bundle.manifest.batch
        assert whole
        plan = bundle.compiled.plan(whole)
        names = (*whole.inputs, *whole.outputs)
        ports = dict(zip(names, (*plan.inputs, *plan.outputs), strict=True))
        super().__init__(name, ports, batch)
        launcher = load_kernels(bundle, sm, plan.kernels_of(choices))
        self._resources.on_close(launcher.close)
        constants = read_constants(bundle)[whole]
        self._plan = ResidentPlan(plan, launcher, constants, batch, self.stream)
        self._resources.on_close(self._plan.close)
        self._choices = choices

    def _compute(self, batch: int, outputs: Sequence[str]) -> None:
        addresses = [self._device[name] for name in self.outputs]
        asked = [at for at, name in enumerate(self.outputs) if name in outputs]
        memory = self._plan.plan.output_addresses(addresses, asked)
        self._plan.enqueue(self._choices, [self._device["images"]], memory, batch)
