"""A whole network on our own kernels. Of NVIDIA's software it needs only the driver."""

from collections.abc import Sequence

from tokenrt.backends.replaying import ReplayingBackend
from tokenrt.bundle import Bundle
from tokenrt.kernels.loading import load_kernels, read_constants
from tokenrt.kernels.plan import Choice
from tokenrt.kernels.resident import ResidentPlan


class CudaBackend(ReplayingBackend):
    def __init__(self, bundle: Bundle, sm: int, choices: Sequence[Choice], name: str) -> None:
        whole, batch = bundle.compiled.whole, bundle.manifest.batch
        assert whole
        plan = bundle.compiled.plan(whole)
        ports = dict(
            zip((*whole.inputs, *whole.outputs), (*plan.inputs, *plan.outputs), strict=True)
        )
        super().__init__(name, ports, batch)
        launcher = load_kernels(bundle, sm, plan.kernels_of(choices))
        self._resources.on_close(launcher.close)
        constants = read_constants(bundle)[whole]
        self._plan = ResidentPlan(plan, launcher, constants, batch, self.stream)
        self._resources.on_close(self._plan.close)
        self._choices = choices

    def _compute(self, batch: int, outputs: Sequence[str]) -> None:
        optional = self._plan.plan.optional_outputs
        memory = [
            0 if at in optional and name not in outputs else self._device[name]
            for at, name in enumerate(self.outputs)
        ]
        self._plan.enqueue(self._choices, [self._device["images"]], memory, batch)
