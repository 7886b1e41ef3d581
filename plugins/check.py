"""Checks every kernel and tactic against float64. Running this module needs a GPU."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from tokenrt import plugins
from tokenrt.bundle.launch_plan import Port, TacticChoice
from tokenrt.errors import TokenrtError
from tokenrt.plugins.cases import Case
from tokenrt.plugins.planner.launch_plans import Plans
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call
from tokenrt.plugins.testing import standard_cases
from tokenrt.plugins.testing.torch_ops import Device, TorchOp, open_gpu, plan_alone
from tokenrt.utils.subprocesses import ChildError, in_child, mark

BATCHES = (1, 3)
REPEATS = 20  # a race shows as a result that varies
TANH_ERROR = 2**-9  # PTX allows tanh.approx.f16 2^-10.987, and the twin rounds as well


def all_cases() -> list[Case]:
    references = [op.part("reference") for op in plugins.ops(is_fused=True).values()]
    return [case for each in (*references, standard_cases) for case in each.cases()]


def case_checks(
    device: Device, cases: Sequence[Case], repeats: int = REPEATS, batches: Sequence[int] = BATCHES
) -> dict[str, Callable[[], str | None]]:
    """Maps each check's title to a function that runs it and returns the problem, or None."""
    plans = Plans(device.sms, None)
    joins = [plan_alone(plans, case.node) for case in cases]
    launcher = device.load(plans.kernels.values())

    def check(case: Case, op: TorchOp, batch: int, choices: list[TacticChoice]) -> str | None:
        inputs = [each.to(device.torch_name) for each in case.inputs(batch)]
        output = op(inputs, choices)
        more = op.outputs(inputs, choices, 2)[1] if case.node.more_outputs else None
        problem = case.judge(output, more, inputs) if case.judge else case.mismatch(output, inputs)
        if problem:
            return problem
        same = all(op(inputs, choices).equal(output) for _ in range(repeats))
        return None if same else "its output varies from run to run"

    return {
        f"{case.title}, batch {batch}, tactic {at}": partial(check, case, op, batch, choices)
        for case, join in zip(cases, joins, strict=True)
        for op in [TorchOp(device, launcher, plans, join)]
        for batch in batches
        for at, choices in enumerate(op.every_tactic(), 1)
    }


def run_twins(device: Device) -> tuple[Tensor, Tensor]:
    """Returns every finite FP16 value, and the (10, values) results of `testing.twins` on them."""
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num(0)
    generator, count = torch.Generator().manual_seed(0), len(x)
    gains = 100 * torch.rand(count, generator=generator)
    shifts = torch.randint(1536 - 512, 1536 + 513, (count,), generator=generator)
    values = torch.stack([x, gains.half(), shifts.half()])[None].to(device.torch_name)
    plans, ports = Plans(device.sms, None), (Port((3, count)), Port((10, count)))
    arguments = {"values": View.whole("input", ports[0]), "out": View.whole("output", ports[1])}
    twins = call("testing.twins:run_twins", (count // 1024, 1), arguments, COUNT=count, BLOCK=1024)
    planner = Planner(plans.pool, [Step(1, [Tactic([twins])])])
    join = plans.finish(planner, "twins", ports[:1], ports[1:])
    assert join
    op = TorchOp(device, device.load(plans.kernels.values()), plans, join)
    return x.float(), op([values], [TacticChoice(0)])[0].cpu().float()


def twins_miss(x: Tensor, results: Tensor) -> str | None:
    gelu, plain_gelu, steps, plain_steps, sums, plain_sums = results[:6]
    if not results[6::2].equal(results[7::2]):
        return "the two conversions differ"
    if not ((gelu - plain_gelu).abs() <= TANH_ERROR * x.abs() + 1e-7).all():
        return "the two GELUs differ"
    # The twin rounds twice, to FP32 and to FP16, which may move a near tie.
    if not ((sums - plain_sums).abs() <= 2**-9 * plain_sums).all():
        return "the two sums differ"
    difference = (steps - plain_steps).abs()
    return (
        None if difference.max() <= 1 and difference.mean() < 1e-3 else "the two roundings differ"
    )


def check_kernels() -> None:
    """Runs the checks in a child process. After a crash, a new child runs the remaining checks."""
    results: dict[str, str | None] = {}
    while True:
        try:
            results = in_child(partial(_run_remaining, results))
            break
        except ChildError as error:
            if not error.last_mark:
                raise
            results, title = error.last_mark
            results[title] = str(error)
            print(f"FAIL {title}: {error}", flush=True)
    failures = sum(map(bool, results.values()))
    print(f"{len(results) - failures} passed, {failures} failed")
    if failures:
        raise TokenrtError(f"{failures} kernel checks failed.")


def _run_remaining(results: dict[str, str | None]) -> dict[str, str | None]:
    device = open_gpu()
    torch.backends.cudnn.allow_tf32 = False
    print(f"Compiling and checking the kernels on {device.name}.", flush=True)
    twins = {"inline PTX against its twins": lambda: twins_miss(*run_twins(device))}
    for title, check in (twins | case_checks(device, all_cases())).items():
        if title not in results:
            mark((results, title))
            problem = results[title] = check()
            print(f"FAIL {title}: {problem}" if problem else f"ok   {title}", flush=True)
    return results


if __name__ == "__main__":
    try:
        # Import this module by name, since a child process cannot find functions in `__main__`.
        import_module("tokenrt.plugins.check").check_kernels()
    except TokenrtError as error:
        sys.exit(f"error: {error}")
