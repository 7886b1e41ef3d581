"""The CPU's own time for each 1080p frame, with the GPU's kernels and copies skipped.

python -m tools.softgpu orin-nano python -m tools.softgpu.frame_time BUNDLE [BUNDLE ...]
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from threading import Event

import numpy as np

import tokenrt
from tokenrt.model import Model
from tokenrt.utils.tables import Table
from tokenrt.video import Frame, Source, run

SIZE = (1080, 1920)
FRAMES, TURNS = 300, 5
METHOD = f"CPU time of all threads, the least of {TURNS} turns of {FRAMES} frames from memory."


def rows(model: Model) -> Iterator[dict[str, object]]:
    random = np.random.default_rng(0)
    # More of them than the CPU's cache holds, as a camera's are.
    bgrx = [random.integers(0, 256, (*SIZE, 4), np.uint8) for _ in range(8)]
    bgr = [np.ascontiguousarray(each[..., :3]) for each in bgrx]
    model.predict(bgrx[0])  # the first frame's check needs the kernels to run
    os.environ["SOFTGPU_SKIP_WORK"] = "1"
    paths: dict[str, Callable[[], object]] = {
        "predict, BGRx": partial(_predict_all, model, bgrx),
        "the loop with an overlay, BGR": partial(run, model, _source(bgr), draw=lambda *_: None),
    }
    for path, action in paths.items():
        least = min(_cpu_seconds(action) for _ in range(TURNS))
        yield {"model": model.manifest.model, "path": path, "us": 1e6 * least / FRAMES}
    del os.environ["SOFTGPU_SKIP_WORK"]


def _predict_all(model: Model, images: list[np.ndarray]) -> None:
    for at in range(FRAMES):
        model.predict(images[at % len(images)])


def _source(images: list[np.ndarray]) -> Source:
    def frames(_: Event) -> Iterator[Frame]:
        return (Frame(images[at % len(images)], at, at / 30) for at in range(FRAMES))

    return Source("memory", frames)


def _cpu_seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


if __name__ == "__main__":
    found = [row for folder in sys.argv[1:] for row in rows(tokenrt.load(folder, "cuda"))]
    print(Table("The CPU's time for a 1080p frame", METHOD, found).markdown())
