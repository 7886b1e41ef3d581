"""From 1080p frames to answers and overlays, on each backend that is here, beside plain code."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from threading import Event

import cv2
import numpy as np

import tokenrt
from tokenrt.benchmarks.peers import our_bundle
from tokenrt.benchmarks.video import moving_scene, plain_overlay
from tokenrt.cuda.gpu import find_gpu, gpu_present
from tokenrt.errors import TokenrtError
from tokenrt.model import Model
from tokenrt.types import Size
from tokenrt.utils.console import counted
from tokenrt.utils.tables import NOT_MEASURED, Table
from tokenrt.utils.timing import measure
from tokenrt.video import Source, run

FRAME_SIZE = (1080, 1920)
METHOD = (
    "vt_fpn_r18 at INT8, on frames in memory. The plain side has the same backend, one frame at a "
    "time, with one bilinear cv2.resize before it. `predict` ends in a full-size mask; the loop "
    "ends in an overlay, which is not encoded."
)


def tables() -> Iterator[Table]:
    target = f"sm{find_gpu().sm}" if gpu_present() else None
    for backend in ("cpu", "cuda", "tensorrt") if target else ("cpu",):
        title = f"1080p frames on BACKEND={backend}"
        try:
            plugins = "auto" if target else "off"
            one, eight = (
                tokenrt.load(our_bundle("vt_fpn_r18", "int8", n, plugins, target).folder, backend)
                for n in (1, 8)
            )
            frames = 160 if backend == "cpu" else 800
            yield Table(title, METHOD, rows(one, eight, FRAME_SIZE, frames))
        except TokenrtError as error:
            yield Table(title, f"{NOT_MEASURED.capitalize()}: {error}", [])


def rows(one: Model, many: Model, size: Size, frames: int) -> list[dict[str, object]]:
    image = next(iter(moving_scene(size, 1))).image

    def plain_mask() -> np.ndarray:
        return cv2.resize(_plain(one, image), size[::-1], interpolation=cv2.INTER_NEAREST)

    timed = measure(plain_mask, lambda: one.predict(image).mask, seconds=frames**0.5 / 4)
    found = {"predict": [1000 / each.percentile_ms(50) for each in timed]}
    for model in (one, many):
        count = model.manifest.batch
        sources = [moving_scene(size, frames // count) for _ in range(count)]
        loops = partial(_plain_loop, one, sources), partial(run, model, sources, draw=lambda *_: 0)
        seconds = []
        for loop in loops * 2:  # the first turn warms each up
            start = time.perf_counter()
            loop()
            seconds.append(time.perf_counter() - start)
        found[f"the loop, {counted(count, 'source')}"] = [frames / s for s in seconds[2:]]
    return [
        {"path": path, "plain frames/s": plain, "tokenrt frames/s": ours, "speed-up": ours / plain}
        for path, (plain, ours) in found.items()
    ]


def _plain(model: Model, image: np.ndarray) -> np.ndarray:
    return np.asarray(model.infer(cv2.resize(image, model.manifest.size[::-1])[None])[0])


def _plain_loop(model: Model, sources: Sequence[Source]) -> None:
    for turn in zip(*(each.frames(Event()) for each in sources), strict=True):
        for frame in turn:
            plain_overlay(frame.image, _plain(model, frame.image))
