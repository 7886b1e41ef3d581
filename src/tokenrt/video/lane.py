"""One source's way through the loop: its own capture, queues, files and summary."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from math import inf
from threading import Event, Thread
from time import perf_counter

from tokenrt.errors import TokenrtError
from tokenrt.preprocess import as_bgr
from tokenrt.result import Result
from tokenrt.utils.files import is_stream
from tokenrt.video.bursts import Pacer
from tokenrt.video.destinations import Destinations
from tokenrt.video.frames import Drawn, Frame, Source
from tokenrt.video.handoff import Handoff
from tokenrt.video.keeper import Keeper
from tokenrt.video.live_model import Input, LiveModel, PreparedFrame
from tokenrt.video.outlet import STREAM_PATIENCE, Outlet
from tokenrt.video.outputs import Outputs
from tokenrt.video.style import Paints
from tokenrt.video.summary import Summary

SILENT_SECONDS = 2.0


class Lane:
    def __init__(self, source: Source, outputs: Outputs, to_infer: Event, to_draw: Event) -> None:
        self.source, self.outputs, self.summary = source, outputs, Summary(source=source.name)
        self.captured: Handoff[tuple[Frame, PreparedFrame]] = Handoff([to_infer])
        self.inferred: Handoff[tuple[Frame, Input, Result]] = Handoff([to_infer, to_draw])
        self.drawn: Handoff[Drawn] = Handoff([to_draw])
        self.outlets: list[Outlet] = []
        self._last_captured = self._last_written = -1  # frames' indices
        self.stop, self.start = Event(), perf_counter()
        self.finished = False  # the source ran out, or one picture was all that was wanted
        self.last_arrival = self.last_turn = self._last_shown = -inf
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
    def problems(self) -> list[str]:
        """What a health check should know. A file that has been read to its end has none."""
        name, state = self.source.name, self.state
        if state == "ended":
            return []
        if state == "failed":
            return [f"{name} has failed: {self.summary.failure}"]
        if state == "waiting":
            return [f"{name} has given no frame yet."]
        found = [each.problem for each in self.outlets if each.problem]
        if (quiet := perf_counter() - self._last_shown) > self.source.longest_gap:
            found.append(f"No frame of {name} has been processed for {quiet:.0f} s.")
        return found

    @property
    def rate(self) -> float:
        times = tuple(self._shown_at)
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0

    def hand_on(self, drawn: Drawn) -> None:
        if perf_counter() - self._last_shown > SILENT_SECONDS:
            self._shown_at.clear()
        self._last_shown = perf_counter()
        self._shown_at.append(self._last_shown)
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

    def capture(self, model: LiveModel, wants_bgr: bool) -> None:
        asked, pacer = perf_counter(), Pacer(self._is_idle, self.stop)
        for frame in self.source.frames(self.stop):
            if self.last_arrival == -inf:
                self.source = replace(self.source, **self.source.learned)
                if self.source.live:
                    self.captured.keep_newest = self.inferred.keep_newest = 1
            self.last_arrival = perf_counter()
            self.summary.stages["capture"].add(self.last_arrival - asked)
            with self.timed("preprocess"):
                image = as_bgr(frame.image) if wants_bgr else frame.image
                item = replace(frame, image=image, source=self.source.name), model.prepare(image)
            if self.source.live:
                pacer.hold(frame)
            self._last_captured = frame.index
            if not self.captured.put(item):
                return
            asked = perf_counter()
        if self.last_arrival == -inf and not self.stop.is_set():
            raise TokenrtError(f"{self.source.name} gave no frames.")
        self.captured.close()

    def _is_idle(self) -> bool:
        is_through = self._last_written == self._last_captured
        return is_through and not any(each.is_filling_up for each in self.outlets)

    def write(self, paints: Paints, keeper: Keeper, is_watched: bool) -> None:
        """`is_watched` if something besides the outputs uses the frames, such as the page."""
        try:
            # Nothing is opened before the first frame, so that no file is ever empty.
            if first := self.drawn.get():
                frames = self._counted(chain([first], self.drawn))
                destinations = Destinations(self.outputs, self.source, paints, keeper)
                if self.source.live:
                    self._write_live(frames, destinations, is_watched)
                else:
                    self._write_file(frames, destinations)
        finally:
            self.summary.seconds = perf_counter() - self.start

    def await_writer(self, writer: Thread, is_interrupted: bool) -> None:
        """Files are finished however long that takes. A pipe's reader cannot hold up a stop."""
        has_pipe = not self.source.live and any(map(is_stream, self.outputs.paths))
        writer.join(STREAM_PATIENCE if is_interrupted and has_pipe else None)
        if writer.is_alive():
            self.close(
                TokenrtError(f"An output of {self.source.name} stalled, and none is finished.")
            )

    def _counted(self, frames: Iterator[Drawn]) -> Iterator[Drawn]:
        for drawn in frames:
            yield drawn
            self._last_written = drawn[0].index
            self.summary.frames += 1
            self.summary.drops = drawn[0].index + 1 - self.summary.frames

    def _write_file(self, frames: Iterator[Drawn], destinations: Destinations) -> None:
        """Every output gets every frame, or none of them replaces an earlier one."""
        with ExitStack() as files:
            sinks = [each.open(files) for each in destinations.all()]
            for frame, result, picture in frames:
                with self.timed("write"):
                    for sink in sinks:
                        sink.write(frame, result, picture)
                self.summary.stages["capture to output"].add(perf_counter() - frame.arrived)
            if self.summary.failure:
                raise self.summary.failure
            if self.source.damage or not self.finished:
                destinations.keep_earlier_files()

    def _write_live(
        self, frames: Iterator[Drawn], destinations: Destinations, is_watched: bool
    ) -> None:
        """The camera goes on for as long as anything still takes its frames."""
        self.outlets = [Outlet(each, self.summary) for each in destinations.all()]
        for drawn in frames:
            for outlet in self.outlets:
                outlet.write(*drawn)
            if not self.outlets:
                self.summary.stages["capture to output"].add(perf_counter() - drawn[0].arrived)
            elif not is_watched and all(each.has_given_up for each in self.outlets):
                break
        for outlet in self.outlets:
            outlet.finish()
        for outlet in self.outlets:
            outlet.raise_failure()
