"""Where a bundle's time goes on this GPU, measured layer by layer."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from tokenrt.backends.tensorrt.runtime import TensorRtBackend
from tokenrt.bundle import PROBE, Bundle
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.probe import Probe
from tokenrt.cuda.launcher import load_kernels
from tokenrt.cuda.resident import TimedPlan
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context
from tokenrt.engine.choice import choose_engine, usable_gpu
from tokenrt.engine.records import Trial
from tokenrt.engine.trial import open_candidate
from tokenrt.utils.tables import Table

Times = Iterator[tuple[str, str, float]]  # a layer, its kernels, and its microseconds


def layer_table(bundle: Bundle, backend: str) -> Table:
    """For the engine that `backend` runs, at the largest batch."""
    gpu, batch = usable_gpu(), bundle.manifest.batch
    engine = choose_engine(bundle, backend, gpu, retry=False)
    images = Probe.decode(bundle.read(PROBE)).batch_of(batch)
    if engine.backend == "cuda":
        method = "Each step is replayed alone, so its cache is warm and it overlaps with no other."
        times = list(_time_steps(bundle, gpu.sm, engine.record.chosen, images))
    else:
        method = "From TensorRT's profiler, under the names of its own fused layers."
        running = open_candidate(bundle, engine.backend, gpu, engine.record.chosen, engine.path)
        assert isinstance(running, TensorRtBackend)
        with closing(running):
            times = [(name, "", took) for name, took in running.layer_microseconds(images).items()]
    total = sum(took for _, _, took in times) or 1
    rows = [
        {"layer": name, "kernels": kernels, "us": took, "share": f"{took / total:.1%}"}
        for name, kernels, took in times
    ]
    return Table(
        f"Layers of {bundle.folder.name}", f"{engine.title}, batch {batch}. {method}", rows
    )


def _time_steps(bundle: Bundle, sm: int, trial: Trial, images: np.ndarray) -> Times:
    whole, (choices,) = bundle.compiled.whole, trial.choices.values()
    assert whole
    plan = bundle.compiled.plan(whole)
    with cuda_context(), ExitStack() as stack:
        stream = stack.enter_context(closing(Resources())).stream()
        launcher = stack.enter_context(closing(load_kernels(bundle, sm, plan.kernels_of(choices))))
        chain = TimedPlan(plan, launcher, read_constants(bundle)[whole], [images], stream)
        stack.callback(chain.close)
        chain.run(choices)  # so that the workspace holds real activations
        named = [(op.title, steps) for op, steps in whole.steps_by_op()]
        unnamed = [(f"step {at}", range(at, at + 1)) for at in range(len(plan.steps))]
        for name, steps in named or unnamed:
            if run := [at for at in steps if at not in plan.skipped_steps(())]:
                launches = (each for at in run for each in plan.steps[at][choices[at].tactic])
                took = sum(chain.microseconds([choices[at]], at) for at in run)
                yield name, ", ".join(each.function for each in launches), took
