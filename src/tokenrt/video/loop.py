"""Capture, inference, drawing and writing, all at once, for any number of sources."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import overload

import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.model import Model
from tokenrt.paint import Paint
from tokenrt.result import Result
from tokenrt.utils.console import progress, say, say_without_stalling
from tokenrt.video.batching import batches
from tokenrt.video.destinations import keeper_of
from tokenrt.video.frames import Frame, Source
from tokenrt.video.lane import Lane
from tokenrt.video.live_model import Input, LiveModel
from tokenrt.video.outputs import Outputs
from tokenrt.video.overlay import draw_result, with_status
from tokenrt.video.sources import Named, open_sources
from tokenrt.video.summary import Summary
from tokenrt.video.window import Window

OnResult = Callable[[Frame, Result], object]
Draw = Callable[[np.ndarray, Frame, Result], object]
STUCK_SECONDS = 12  # how long a stop waits for a capture that is stuck in a dead stream


@overload
def run(
    model: Model | LiveModel,
    source: Source | str | int | Path,
    outputs: Outputs | None = None,
    on_result: OnResult | None = None,
    limit: int | None = None,
    *,
    draw: Draw | None = None,
    confidence: bool = False,
    min_confidence: float = 0,
) -> Summary: ...
@overload
def run(
    model: Model | LiveModel,
    source: list[Named] | list[Source],
    outputs: Outputs | None = None,
    on_result: OnResult | None = None,
    limit: int | None = None,
    *,
    draw: Draw | None = None,
    confidence: bool = False,
    min_confidence: float = 0,
) -> list[Summary]: ...
def run(
    model: Model | LiveModel,
    source: Named | list[Named] | list[Source],
    outputs: Outputs | None = None,
    on_result: OnResult | None = None,
    limit: int | None = None,
    *,
    draw: Draw | None = None,
    confidence: bool = False,
    min_confidence: float = 0,
) -> Summary | list[Summary]:
    """Run until each source ends or gives `limit` frames, `on_result` returns False, or Ctrl-C.

    `draw(picture, frame, result)` may draw on the picture before it is shown and recorded.
    """
    outputs, named = outputs or Outputs(), source if isinstance(source, list) else [source]
    live = model if isinstance(model, LiveModel) else LiveModel(model)
    live.model.check_min_confidence(min_confidence)
    if outputs.masks and not live.model.is_segmenter:
        raise TokenrtError(f"{live.model.manifest.model} is a classifier, and gives no masks.")
    with ExitStack() as stack:
        sources = open_sources(named)
        for given, opened in zip(named, sources, strict=True):
            if not isinstance(given, Source):  # the caller's own stays open
                stack.enter_context(opened)
        loop = _Loop(live, sources, outputs, on_result, draw, limit)
        stack.enter_context(outputs.claimed(sources, limit))
        loop.run(confidence, min_confidence)
    for lane in loop.lanes:
        if lane.source.damage:
            say(lane.source.damage.describe(lane.source.name))
    summaries = [replace(lane.summary, damaged=lane.source.damage.frames) for lane in loop.lanes]
    if all(failures := [each.failure for each in summaries]):
        for each in filter(lambda each: each.unwritten, summaries):  # the caller gets no summary
            say_without_stalling(f"{each.source}: {each.describe()}")
        raise next(filter(None, failures))
    return summaries if named is source else summaries[0]


class _Loop:
    def __init__(
        self,
        live: LiveModel,
        sources: Sequence[Source],
        outputs: Outputs,
        on_result: OnResult | None,
        draw: Draw | None,
        limit: int | None,
    ) -> None:
        self.live, self.outputs = live, outputs
        self.on_result, self.draw, self.limit = on_result, draw, limit
        self.needs_pictures = bool(outputs.needs_pictures or draw)
        self.to_infer, self.to_draw = Event(), Event()
        self.lanes = [
            Lane(source, own, self.to_infer, self.to_draw)
            for source, own in zip(sources, outputs.of_each(sources), strict=True)
        ]
        self.windows: dict[Lane, Window] = {}
        self.fatal: list[BaseException] = []
        # Both are by bundle, since frames that are on their way outlast a change of model.
        self.paints, self.marks = dict[str, Paint](), dict[str, str]()
        live.admit = self._admit
        self._admit(live.model)

    def _admit(self, model: Model) -> None:
        """Raises if the style does not suit the model's classes."""
        bundle, origin = model.manifest.id, model.manifest.weights.origin
        self.paints[bundle] = self.outputs.style.paint(model)
        self.marks[bundle] = f"{origin} weights" if origin in ("demo", "random") else ""

    def run(self, confidence: bool, min_confidence: float) -> None:
        lanes, outputs = self.lanes, self.outputs
        keeper = keeper_of(outputs.keep, [lane.outputs for lane in lanes])
        with ExitStack() as displays:
            self._open_displays(displays)
            wants_bgr, writers, captures = bool(self.on_result or self.draw), [], []
            is_watched = wants_bgr or outputs.window or outputs.serve is not None
            for lane in lanes:
                write = partial(lane.write, self.paints, keeper, is_watched)
                writers.append(self._start(write, lane))
                captures.append(self._start(partial(lane.capture, self.live, wants_bgr), lane))
            inference = self._start(partial(self._infer, confidence, min_confidence), None)
            is_interrupted = False
            try:
                self._present()
            except KeyboardInterrupt:
                is_interrupted = True
            except BaseException as error:
                self.fatal.append(error)
            for lane in lanes:
                lane.close(*self.fatal[:1])
            for lane, writer in zip(lanes, writers, strict=True):
                lane.await_writer(writer, is_interrupted)
            inference.join()
            deadline = time.monotonic() + STUCK_SECONDS
            for thread in captures:
                thread.join(max(0, deadline - time.monotonic()))
            if self.fatal:
                raise self.fatal[0]
            if all(lane.source.count == 1 and lane.finished for lane in lanes):
                self._keep_showing()

    def _open_displays(self, displays: ExitStack) -> None:
        for lane in self.lanes if self.outputs.window else ():
            window = Window(lane.source.name if len(self.lanes) > 1 else "")
            self.windows[lane] = displays.enter_context(closing(window))
        if self.outputs.serve is not None:
            from tokenrt.video.page import LivePage  # only it needs prometheus_client

            page = LivePage(str(self.outputs.serve), self.live, self.lanes, self.paints)
            say(f"The live page is at {displays.enter_context(closing(page)).url}")

    def _start(self, work: Callable[[], None], own: Lane | None) -> Thread:
        """Run `work` on a thread. A known error ends only its `own` lane; any other ends all."""

        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                if own is None or not isinstance(error, TokenrtError | OSError):
                    self.fatal.append(error)
                elif len(self.lanes) > 1 and not own.stop.is_set():
                    say_without_stalling(
                        f"{own.source.name} has failed, and the others go on: {error}"
                    )
                for lane in [own] if own and not self.fatal else self.lanes:
                    lane.close(error)

        thread = Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _infer(self, confidence: bool, min_confidence: float) -> None:
        for batch in batches(self.lanes, lambda: self.live.model.manifest.batch, self.to_infer):
            taken = filter(None, (lane.captured.get() for lane in batch))
            frames, prepared = zip(*taken, strict=True)
            start = time.perf_counter()
            answers = self.live.answer(prepared, confidence, min_confidence, self._paint_of)
            seconds = time.perf_counter() - start
            for lane, frame, answer in zip(batch, frames, answers, strict=True):
                lane.summary.stages["inference"].add(seconds)
                lane.inferred.put((frame, *answer))

    def _paint_of(self, model: Model) -> Paint | None:
        return self.paints[model.manifest.id] if self.needs_pictures else None

    def _present(self) -> None:
        """Draw and hand on results. It runs on the calling thread, which windows need."""
        counts = [self.limit or lane.source.count or 0 for lane in self.lanes]
        total = sum(counts) if all(counts) else None
        for lane, frame, given, result in progress(self._results(), "frames", total):
            picture = frame.image
            if self.needs_pictures:
                with lane.timed("draw"):
                    picture = self._picture(lane, frame, given, result)
            lane.hand_on((frame, result, picture))
            answer = self.on_result and self.on_result(frame, result)
            if lane.shown == self.limit:
                lane.finished = self.limit in (1, lane.source.count)
                lane.close()
            if isinstance(answer, bool | np.bool_) and not answer:
                return

    def _results(self) -> Iterator[tuple[Lane, Frame, Input, Result]]:
        """A lane whose writer is behind is passed over, and holds up no other."""
        while running := [lane for lane in self.lanes if not lane.drawn.is_closed]:
            self.to_draw.clear()
            for lane in running:
                if lane.inferred.is_spent:
                    lane.finished = not lane.summary.failure
                    lane.close()
                elif lane.inferred.waiting and lane.drawn.room and (item := lane.inferred.get()):
                    yield lane, *item
            if self._is_dismissed():
                return
            self.to_draw.wait(0.05)

    def _picture(self, lane: Lane, frame: Frame, given: Input, result: Result) -> np.ndarray:
        has_legend = bool(self.outputs.out or self.outputs.window)  # the page has its own, as text
        paint, mark = self.paints[result.bundle], self.marks[result.bundle]
        picture = draw_result(frame.image, given, result, paint, has_legend, mark)
        if self.draw:
            self.draw(picture, frame, result)
        if window := self.windows.get(lane):
            age = 1000 * (time.perf_counter() - frame.arrived)
            window.show(with_status(picture, f"{lane.rate:.0f} frames/s  {age:.0f} ms"))
        return picture

    def _is_dismissed(self) -> bool:
        return any(window.is_dismissed() for window in self.windows.values())

    def _keep_showing(self) -> None:
        """A single picture stays up to be looked at."""
        if self.windows or self.outputs.serve is not None:
            with suppress(KeyboardInterrupt):
                say("The picture stays up until Ctrl-C.")
                while not self._is_dismissed():
                    time.sleep(0.03)
