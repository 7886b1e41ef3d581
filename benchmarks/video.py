"""The video loop with the model's time taken out, beside the loop that people write."""

import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event

import cv2
import numpy as np

from tokenrt.benchmarks.peers import our_bundle
from tokenrt.bundle.probe import probe_images
from tokenrt.model import Model
from tokenrt.paint import Paint
from tokenrt.result import Result
from tokenrt.utils.tables import Table
from tokenrt.video import Frame, Outputs, Source, run
from tokenrt.video.recorder import Recorder

FRAMES = 200
COLOURS = Paint.of([""] * 255).colours[:, None]


class FixedAnswer:
    """In the place of a network: one mask, after a set delay."""

    name = "a fixed answer"
    outputs: Sequence[str] = ("mask",)

    def __init__(self, mask: np.ndarray, seconds: float = 0) -> None:
        self.mask, self.seconds = mask.astype(np.int32)[None], seconds

    def run(
        self, images: np.ndarray, outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        time.sleep(self.seconds)
        return {"mask": self.mask.repeat(len(images), 0)}

    def close(self) -> None:
        """It holds nothing."""


def moving_scene(size: tuple[int, int], count: int, rate: float | None = None) -> Source:
    """A pan across a made-up picture; live if it has a rate."""
    scene = cv2.resize(probe_images((512, 1024))[-1], (size[1] + 400, size[0]))

    def frames(stop: Event) -> Iterator[Frame]:
        start = time.perf_counter()
        for index in range(count):
            if rate:
                time.sleep(max(0, start + index / rate - time.perf_counter()))
            left = 2 * index % 400
            yield Frame(scene[:, left : left + size[1]].copy(), index, index / 30)

    return Source("a made-up scene", frames, live=bool(rate), count=count)


def write_clip(path: Path, size: tuple[int, int], count: int) -> Path:
    scene = moving_scene(size, count)
    recorder = Recorder(path, path.suffix, scene)
    for frame in scene.frames(Event()):
        recorder.write(frame, Result([], frame.image, size), frame.image)
    recorder.close()
    return path


def tables() -> Iterator[Table]:
    manifest = our_bundle("vt_fpn_r18", "int8", plugins="off").manifest
    coarse = np.random.default_rng(0).random((6, 8, len(manifest.labels)), np.float32)
    mask = cv2.resize(coarse, manifest.size[::-1]).argmax(2).astype(np.uint8)
    model, rows = Model(manifest, FixedAnswer(mask)), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in ((360, 640), (1080, 1920), (2160, 3840)):
            clip = write_clip(folder / "clip.mp4", size, FRAMES if size[0] < 2000 else FRAMES // 4)
            plain = _plain_rate(clip, folder / "plain.mp4", mask)
            ours = run(model, clip, Outputs(folder / "ours.mp4")).rate
            row = {"frame": f"{size[1]}x{size[0]}", "plain frames/s": plain}
            rows.append(row | {"tokenrt frames/s": ours, "speed-up": ours / plain})
        method = (
            "An H.264 file in, an overlaid MP4 out, and a model that hands over a mask at no cost. "
            "The plain loop reads, resizes, colours and blends in OpenCV, and has the same encoder."
        )
        yield Table("The video loop", method, rows)

        slow = Model(manifest, FixedAnswer(mask, 0.1))
        live = run(slow, moving_scene((1080, 1920), 300, rate=30), Outputs(folder / "live.mp4"))
        p50, p99 = map(live.stages["capture to output"].percentile_ms, (50, 99))
        row = {"shown": live.frames, "dropped": live.drops, "age p50 ms": p50, "age p99 ms": p99}
        method = "1080p at 30 frames/s for 10 s, with a model of 100 ms."
        yield Table("A live source", method, [row])

        megabytes = {}

        def note_memory(frame: Frame, result: Result) -> None:
            if frame.index + 1 in (1000, 10_000, 20_000):
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                megabytes[f"MB at frame {frame.index + 1:,}"] = pages * resource.getpagesize() / 1e6

        outputs = Outputs(folder / "long.mp4", folder / "long.jsonl")
        run(model, replace(moving_scene((180, 320), 20_000), count=None), outputs, note_memory)
        method = "Resident, with a video and results being written."
        yield Table("Memory over a long run", method, [megabytes])


def plain_overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    colours = cv2.applyColorMap(mask, COLOURS)
    tint = cv2.resize(colours, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return cv2.addWeighted(image, 0.5, tint, 0.5, 0)


def _plain_rate(clip: Path, out: Path, mask: np.ndarray) -> float:
    start, frames = time.perf_counter(), 0
    capture = cv2.VideoCapture(str(clip))
    size = (int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)))
    recorder = Recorder(out, out.suffix, moving_scene(size[::-1], 0))
    while (read := capture.read())[0]:
        cv2.resize(image := read[1], mask.shape[::-1])
        drawn = plain_overlay(image, mask)
        recorder.write(Frame(image, frames, frames / 30), Result([], mask, size[::-1]), drawn)
        frames += 1
    recorder.close()
    return frames / (time.perf_counter() - start)
