"""Streams that arrive in bursts. HLS sends seconds at a time, and any network can."""

from collections.abc import Callable
from math import inf
from threading import Event
from time import perf_counter

from tokenrt.video.frames import Frame

LONGEST_STEP = 10.0  # seconds; a time stamp that jumps further than the clock did is not believed
MOST_DRIFT = 60.0  # seconds between a stream's time stamps and this machine's clock
PAUSE = 0.25  # seconds by which a frame is late when a new burst begins
RECENTLY = 30.0  # seconds
HURRY, LEAST_IN_BURSTS = 0.9, 0.75


class Timeline:
    """Where each frame belongs in a recording: by its time stamp, where that is believable."""

    def __init__(self) -> None:
        self._start = self._arrived = 0.0
        self._position: float | None = None
        self._stamp: float | None = None

    def reconnect(self) -> None:
        """Forget the last time stamp, since a new connection starts its own."""
        self._stamp = None

    def place(self, stamp: float | None, arrived: float) -> float:
        """Seconds from the first frame."""
        if self._position is None:
            self._start, self._position = arrived, 0.0
        else:
            gap = arrived - self._arrived
            step = gap if stamp is None or self._stamp is None else stamp - self._stamp
            drift = self._position + step - (arrived - self._start)
            is_believable = 0 < step <= gap + LONGEST_STEP and abs(drift) <= MOST_DRIFT
            self._position += step if is_believable else gap
        self._stamp, self._arrived = stamp, arrived
        return self._position


class Pacer:
    """Holds a frame that came early until the one before it is done, or until it is due.

    So a model that keeps up sees a whole burst, as fast as it can. For one that does not, frames
    are held less and less, until only the newest is kept. A stream that pauses regularly is still
    spread out, since otherwise the model would idle through each pause.
    """

    def __init__(self, is_idle: Callable[[], bool], stop: Event) -> None:
        self._is_idle, self._stop = is_idle, stop
        self._position: float | None = None
        self._share = 1.0  # of the time between two frames, for which one may be held
        self._released = self._waited_for_stream = perf_counter()
        self._paused = -inf
        # For a stream with no time stamps: the last burst's length, over its frames.
        self._burst_start, self._burst_frames, self._usual_step = perf_counter(), 0, 0.0

    def hold(self, frame: Frame) -> None:
        waited = frame.arrived - self._released
        step = self._step_to(frame, waited)
        due = self._released + self._longest_hold(frame.arrived, waited, step)
        while not (is_idle := self._is_idle()) and perf_counter() < due:
            if self._stop.wait(0.001):
                break
        self._share = 1.0 if is_idle else self._share * HURRY
        self._position, self._released = frame.position, perf_counter()

    def _step_to(self, frame: Frame, waited: float) -> float:
        """The stream's own time from the last frame to this one; 0 if it cannot be known."""
        if frame.position is not None:
            return 0 if self._position is None else frame.position - self._position
        if waited > PAUSE:
            self._usual_step = (frame.arrived - self._burst_start) / max(1, self._burst_frames)
            self._burst_start, self._burst_frames = frame.arrived, 0
        self._burst_frames += 1
        is_bursty = frame.arrived - self._burst_start < RECENTLY and self._usual_step < PAUSE
        return self._usual_step if is_bursty else 0

    def _longest_hold(self, now: float, waited: float, step: float) -> float:
        if waited > step / 2:
            self._waited_for_stream = now
        if step and waited > step + PAUSE:
            self._paused = now
        if now - self._waited_for_stream > RECENTLY:
            return 0  # no burst is this long: we are falling behind the stream
        return step * max(self._share, LEAST_IN_BURSTS if now - self._paused < RECENTLY else 0)
