"""Loads cubins into the CUDA context, and launches them on a given stream."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from tokenrt.bundle import Bundle
from tokenrt.bundle.launch_plan import OVERLAP_SM, Addresses, Cubin, LaunchPlan, TacticChoice
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.operations import KernelLaunch
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context
from tokenrt.errors import TokenrtError

STATIC_SHARED_BYTES = 48 * 1024
OVERLAP_DRIVER = 12030  # the first to capture overlapping launches into a graph


class Launcher:
    """All loading happens here, since `run` may be inside a CUDA graph capture."""

    def __init__(self, cubins: Iterable[tuple[Cubin, bytes]]) -> None:
        self._resources, self._functions = Resources(), dict[str, tuple[int, Cubin]]()
        self.overlaps = call(driver().cuDriverGetVersion) >= OVERLAP_DRIVER
        with cuda_context():
            for cubin, image in cubins:
                self._functions[cubin.kernel] = (self._load(cubin, image), cubin)
                self.overlaps &= cubin.sm >= OVERLAP_SM

    def close(self) -> None:
        self._resources.close()

    @property
    def kernels(self) -> set[str]:
        return set(self._functions)

    def launch_of(
        self,
        kernel: str,
        grid: tuple[int, int, int],
        arguments: Iterable[int],
        overlaps: bool = False,
    ) -> KernelLaunch:
        return KernelLaunch(*self._functions[kernel], grid, tuple(arguments), overlaps)

    def run(
        self,
        plan: LaunchPlan,
        choices: Sequence[TacticChoice],
        addresses: Addresses,
        batch: int,
        stream: int,
    ) -> None:
        for launch in self.launches_of(plan, choices, addresses, batch):
            launch.enqueue(stream)

    def launches_of(
        self, plan: LaunchPlan, choices: Sequence[TacticChoice], addresses: Addresses, batch: int
    ) -> Iterator[KernelLaunch]:
        for at, (launch, choice) in enumerate(plan.launches(choices, addresses.asked)):
            values = [addresses.resolve(each, batch, choice.early) for each in launch.arguments]
            # The first launch follows work that is not ours, so it never overlaps. Only kernels
            # with an `early` argument wait for their inputs themselves; format 1 has none.
            waits = any(each.space == "early" for each in launch.arguments)
            overlaps = self.overlaps and choice.overlaps and waits and at > 0
            yield self.launch_of(launch.kernel, launch.programs(batch), values, overlaps)

    def _load(self, cubin: Cubin, image: bytes) -> int:
        cuda = driver()
        module = call(cuda.cuModuleLoadData, image)
        self._resources.on_close(partial(cuda.cuModuleUnload, module))
        function = call(cuda.cuModuleGetFunction, module, cubin.entry.encode())
        if cubin.shared_bytes > STATIC_SHARED_BYTES:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cuda.cuFuncSetAttribute, function, limit, cubin.shared_bytes)
        return int(function)


def load_kernels(bundle: Bundle, sm: int, names: Collection[str] | None = None) -> Launcher:
    """Load the named kernels, or all of them if `names` is None."""
    if not (cubins := bundle.compiled.cubins_for(sm)):
        raise TokenrtError(f"{bundle.folder} has no kernels for SM {sm}. Add it with TARGET.")
    wanted = (cubin for cubin in cubins if names is None or cubin.kernel in names)
    return Launcher((cubin, bundle.read(cubin.file)) for cubin in wanted)
