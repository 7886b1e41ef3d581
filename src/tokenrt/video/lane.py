"""One source's way through the loop: its own capture, queues, files and summary."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from threading import Event
from time import perf_counter

import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.model import Model
from tokenrt.preprocess import as_bgr
from tokenrt.result import Result
from tokenrt.staging.frames import Staged
from tokenrt.timing import Latencies
from tokenrt.video.frames import Frame, Sink, Source
from tokenrt.video.handoff import Handoff
from tokenrt.video.outputs import Outputs

STAGES = ("capture", "preprocess", "inference", "draw", "write", "capture to output")
SILENT_SECONDS = 2.0

Input = np.ndarray | Staged
Drawn = tuple[Frame, Result, np.ndarray]


@dataclass
class Summary:
    frames: int = 0
    drops: int = 0
    damaged: int = 0  # frames of a file that could not be read, or only in part
    seconds: float = 0.0
    stages: dict[str, Latencies] = field(default_factory=lambda: defaultdict(Latencies))
    source: str = ""
    failure: BaseException | None = None  # what ended this source, among several

    @property
    def rate(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0

    def describe(self) -> str:
        lost = f"{self.drops} dropped" + f", {self.damaged} damaged" * bool(self.damaged)
        lines = [f"{self.frames} frames, {lost}, {self.rate:.1f} frames/s"]
        for name in filter(self.stages.__contains__, STAGES):
            p50, p99 = map(self.stages[name].percentile_ms, (50, 99))
            lines.append(f"  {name:<18} p50 {p50:7.1f} ms   p99 {p99:7.1f} ms")
        return "\n".join(lines)


class Lane:
    def __init__(self, source: Source, outputs: Outputs, to_infer: Event, to_draw: Event) -> None:
        self.source, self.outputs, self.summary = source, outputs, Summary(source=source.name)
        self.captured: Handoff[tuple[Frame, Input]] = Handoff(source.live, [to_infer])
        self.inferred: Handoff[tuple[Frame, Input, Result]] = Handoff(
            source.live, [to_infer, to_draw]
        )
        self.drawn: Handoff[Drawn] = Handoff(False, [to_draw])
        self.stop, self.start = Event(), perf_counter()
        self.finished = False  # the source ran out, or one picture was all that was wanted
        self.last_arrival = self.last_turn = -inf
        self.latest: Drawn | None = None
        self.shown, self._shown_at = 0, deque[float](maxlen=30)

    @property
    def state(self) -> str:
        if self.drawn.is_closed:
            return "failed" if self.summary.failure else "ended"
        if self.latest is None:
            return "waiting"
        if not self.source.live:
            return "playing"
        return "silent" if perf_counter() - self.last_arrival > SILENT_SECONDS else "live"

    @property
    def rate(self) -> float:
        times = tuple(self._shown_at)
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0

    def hand_on(self, drawn: Drawn) -> None:
        if self._shown_at and perf_counter() - self._shown_at[-1] > SILENT_SECONDS:
            self._shown_at.clear()
        self._shown_at.append(perf_counter())
        self.latest, self.shown = drawn, self.shown + 1
        self.drawn.put(drawn)

    def close(self, failure: BaseException | None = None) -> None:
        self.summary.failure = self.summary.failure or failure
        self.stop.set()
        for handoff in (self.captured, self.inferred, self.drawn):
            handoff.close()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.summary.stages[stage].add(perf_counter() - start)

    def capture(self, model: Model, wants_bgr: bool) -> None:
        asked = perf_counter()
        for frame in self.source.frames(self.stop):
            self.last_arrival = perf_counter()
            self.summary.stages["capture"].add(self.last_arrival - asked)
            with self.timed("preprocess"):
                image = as_bgr(frame.image) if wants_bgr else frame.image
                item = replace(frame, image=image, source=self.source.name), model.stage(image)
            if not self.captured.put(item):
                return
            asked = perf_counter()
        if self.last_arrival == -inf and not self.stop.is_set():
            raise TokenrtError(f"{self.source.name} gave no frames.")
        self.captured.close()

    def write(self, open_sinks: Callable[[ExitStack], list[Sink]]) -> None:
        summary = self.summary
        with ExitStack() as files:
            files.callback(lambda: setattr(summary, "seconds", perf_counter() - self.start))
            sinks: list[Sink] | None = None
            for frame, result, picture in self.drawn:
                if sinks is None:  # not before the first frame, so that no file is ever empty
                    sinks = open_sinks(files)
                with self.timed("write"):
                    for sink in sinks:
                        sink.write(frame, result, picture)
                summary.stages["capture to output"].add(perf_counter() - frame.arrived)
                summary.frames += 1
                summary.drops = frame.index + 1 - summary.frames
            if summary.failure:  # so that a part does not replace a whole earlier file
                raise summary.failure
            if sinks and not self.source.live and (self.source.damage or not self.finished):
                self.outputs.keep_earlier_files()
