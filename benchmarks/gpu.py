"""Real bundles on our own kernels, beside torch.compile. It needs neither TensorRT nor ModelOpt."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from tokenrt.benchmarks.compiled_peer import captured, compiled, peer_device, peer_module
from tokenrt.benchmarks.few_multiprocessors import confined_stream, orin_chain
from tokenrt.benchmarks.peers import WORK, our_bundle
from tokenrt.bundle import PROBE, Bundle
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.launch_plan import TacticChoice
from tokenrt.bundle.probe import IMAGE_SLACK, Probe
from tokenrt.cuda.gpu import Gpu, find_gpu, gpu_present
from tokenrt.cuda.launcher import load_kernels
from tokenrt.cuda.resident import TimedPlan
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context, microseconds
from tokenrt.engine.engines import ensure_engine
from tokenrt.engine.judges import WholeJudge
from tokenrt.engine.tuner import Limits, Tuner
from tokenrt.engine.tuning import HANG_SECONDS, TUNING_SECONDS
from tokenrt.errors import TokenrtError
from tokenrt.utils.subprocesses import ChildError, in_child
from tokenrt.utils.tables import NOT_MEASURED, Table

Row = dict[str, Any]

SECONDS = 460  # whatever is running then is stopped, so that the section ends within 8 minutes
FEWEST_SECONDS = 30  # a row is not started with less time left than this
PRECISIONS = ("int8", "fp16")
METHOD = (
    "The peer is torch.compile at FP16, with freezing, cudnn.benchmark, channel-last tensors and "
    "fused attention, from normalised pixels; ours starts from uint8. "
    "A segmenter ends in its mask. Each side is a CUDA graph with its input on the GPU. "
    "Times are medians of 5 turns of 50 queued replays. "
    "On 8 SMs both sides are confined by a green context, and ours keeps to Orin's instructions."
)
# Each is a model, its batch, and whether it is confined to 8 SMs. Headlines come first.
ROWS = {
    "ceit": [
        *(("ceit_t", batch, confined) for batch, confined in ((1, False), (64, False), (1, True))),
        *((name, batch, False) for name in ("ceit_s", "ceit_b") for batch in (1, 64)),
    ],
    "vt": [
        (name, batch, confined)
        for name, large in (("vt_fpn_r18", 16), ("vt_r18", 64))
        for batch, confined in ((1, False), (large, False), (1, True))
    ],
}


def tables(family: str) -> Iterator[Table]:
    if not gpu_present():
        yield Table("On a GPU", f"{NOT_MEASURED.capitalize()}: it needs a GPU.", [])
        return
    deadline, gpu = time.monotonic() + SECONDS, find_gpu()
    for name, batch, confined in ROWS[family]:
        title = f"{name}, batch {batch}{', 8 SMs' if confined else ''}"
        job = partial(model_rows, name, batch, confined, gpu, WORK.resolve())
        left = deadline - time.monotonic()
        try:  # a crash, in the peer's compiler too, costs one table
            if left < FEWEST_SECONDS:
                raise ChildError("the time ran out")
            yield Table(f"{gpu.name}: {title}", METHOD, in_child(job, left))
        except ChildError as error:
            yield Table(f"{gpu.name}: {title}", f"{NOT_MEASURED.capitalize()}: {error}", [])


def model_rows(name: str, batch: int, confined: bool, gpu: Gpu, work: Path) -> list[Row]:
    bundles = {
        each: our_bundle(name, each, batch, "auto", f"sm{gpu.sm}", work) for each in PRECISIONS
    }
    manifest, device = bundles["int8"].manifest, peer_device()
    module: Any = peer_module(name, len(manifest.labels))
    module.to(device, torch.float16, memory_format=torch.channels_last)
    normalised = torch.randn(batch, 3, *manifest.size)
    normalised = normalised.to(device, torch.float16, memory_format=torch.channels_last)
    with cuda_context(), closing(Resources()) as resources, ExitStack() as graphs:
        stream = confined_stream() if confined else resources.stream()
        chains = {each: _tuned(bundles[each], gpu, confined, stream) for each in PRECISIONS}
        replays = {"peer": captured(partial(compiled(module), normalised), stream)}
        for each, (chain, choices) in chains.items():
            replays[each] = graphs.enter_context(closing(chain.graph(choices)))
        times = _in_turns(replays, stream)
    return [
        {
            "precision": each,
            "launches": len(list(chain.plan.launches(choices))),
            "us": times[each],
            "peer us": times["peer"],
            "speed-up": times["peer"] / times[each],
        }
        for each, (chain, choices) in chains.items()
    ]


def _tuned(
    bundle: Bundle, gpu: Gpu, confined: bool, stream: int
) -> tuple[TimedPlan, list[TacticChoice]]:
    """The bundle's whole plan and its tuned tactics, checked against the probe's logits."""
    probe, whole = Probe.decode(bundle.read(PROBE)), bundle.compiled.whole
    assert whole
    images = probe.images[:1].repeat(bundle.manifest.batch, 0)
    if confined:
        chain = orin_chain(bundle, gpu.sm, images, stream)
        limits = Limits(TUNING_SECONDS, HANG_SECONDS)
        choices = Tuner(chain, WholeJudge(probe, whole), limits).tune()
    else:
        choices = ensure_engine(bundle, "cuda", gpu).record.chosen.choices[whole.plan]
        launcher, constants = load_kernels(bundle, gpu.sm), read_constants(bundle)[whole]
        chain = TimedPlan(bundle.compiled.plan(whole), launcher, constants, [images], stream)
    errors = chain.run(choices)[0].reshape(len(images), -1) - probe.logits[0].ravel()
    if not np.sqrt(np.square(errors).mean()) <= IMAGE_SLACK * probe.tolerance * probe.logits.std():
        raise TokenrtError(f"{bundle.manifest.describe()} gives wrong logits.")
    return chain, choices


def _in_turns(replays: Mapping[str, Callable[[], object]], stream: int) -> dict[str, float]:
    turns = [[microseconds(each, stream, 50) for each in replays.values()] for _ in range(5)]
    return dict(zip(replays, map(median, zip(*turns, strict=True)), strict=True))
