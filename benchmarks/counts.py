"""With no GPU: what the demo bundles launch, and what their kernels occupy. No timings."""

from collections import Counter
from collections.abc import Iterator
from math import prod

from tokenrt.benchmarks.peers import our_bundle
from tokenrt.bundle import Bundle
from tokenrt.bundle.launch_plan import Cubin, TacticChoice
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.plugins.planner.compiler import instructions
from tokenrt.utils.tables import Table

REGISTERS = 65536
METHOD = "Counts at batch 1, for each step's first tactic. Instructions are those in the cubin."


def occupancy(cubin: Cubin) -> float:
    """The share of a multiprocessor's threads that can be resident."""
    limits = ARCHITECTURES[cubin.sm]
    blocks = min(
        limits.threads // cubin.threads,
        REGISTERS // (-(-cubin.registers // 8) * 8 * cubin.threads),
        (limits.shared_bytes + 1024) // (cubin.shared_bytes + 1024),
    )
    return blocks * cubin.threads / limits.threads


def tables() -> Iterator[Table]:
    for name in ("ceit_t", "vt_fpn_r18"):
        bundle = our_bundle(name, "int8", target="orin,h100")
        for gpu, sm in (("Orin", 87), ("H100", 90)):
            yield Table(f"Kernels of {name} at INT8 on an {gpu}", METHOD, kernel_rows(bundle, sm))


def kernel_rows(bundle: Bundle, sm: int) -> list[dict[str, object]]:
    compiled = bundle.compiled
    cubins = {each.kernel: each for each in compiled.cubins_for(sm)}
    assert compiled.whole
    plan = compiled.plan(compiled.whole)
    first = [TacticChoice(tactics[0]) for tactics in plan.tactics_within(cubins)]
    launches = Counter(
        (cubins[each.kernel], prod(each.programs(1))) for each, _ in plan.launches(first)
    )
    return [
        {
            "kernel": cubin.entry,
            "launches": count,
            "programs": programs,
            "registers": cubin.registers,
            "shared KB": cubin.shared_bytes // 1024,
            "instructions": instructions(bundle.read(cubin.file)).total(),
            "occupancy": f"{occupancy(cubin):.0%}",
        }
        for (cubin, programs), count in launches.items()
    ]
