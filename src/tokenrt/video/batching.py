"""Gathers the frames of all sources into batches."""

from collections.abc import Callable, Iterator, Sequence
from threading import Event
from time import perf_counter

from tokenrt.video.lane import Lane

DEADLINE = 0.005  # seconds that a frame waits for those of other cameras


def batches(
    lanes: Sequence[Lane], largest: Callable[[], int], changed: Event
) -> Iterator[list[Lane]]:
    """Yields a lane for each frame of a batch. Lanes that have waited longest come first."""
    deadline = None
    while True:
        changed.clear()
        for lane in lanes:
            if lane.captured.is_spent and not lane.inferred.is_closed:
                lane.inferred.close()
        if not (running := [lane for lane in lanes if not lane.inferred.is_closed]):
            return
        most = largest()  # it may change with the bundle
        running.sort(key=lambda lane: lane.last_turn)
        ready = {lane: min(lane.captured.waiting, lane.inferred.room) for lane in running}
        batch = [lane for turn in range(most) for lane in running if ready[lane] > turn][:most]
        if not batch:
            changed.wait()
            continue
        deadline = deadline or perf_counter() + DEADLINE
        is_due = any(not ready[lane] and lane.state == "live" for lane in running)
        if len(batch) < most and is_due and (left := deadline - perf_counter()) > 0:
            changed.wait(left)
            continue
        deadline = None
        for lane in batch:
            lane.last_turn = perf_counter()
        yield batch
