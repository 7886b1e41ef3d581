"""An output of a live source, on a thread of its own: if it stalls or fails, no other does."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from threading import Thread
from time import perf_counter

import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.result import Result
from tokenrt.utils.console import say_without_stalling
from tokenrt.video.frames import Drawn, Frame, Sink
from tokenrt.video.handoff import Handoff
from tokenrt.video.summary import Summary

WAITING_PICTURES, WAITING_RESULTS = 8, 64  # past these, an output loses its oldest
STALL_SECONDS = 2.0  # a write that takes this long has stalled
# Seconds, when stopping: for a stream to take all that is left, and for one write to a file.
STREAM_PATIENCE, FILE_PATIENCE = 4.0, 30.0
RETRY_SECONDS = 1.0
NO_PICTURE = np.empty((0, 0, 3), np.uint8)


@dataclass(frozen=True)
class Destination:
    name: str  # safe to show
    open: Callable[[ExitStack], Sink]  # the stack closes what was opened
    takes_pictures: bool
    is_stream: bool  # its reader is another program, which may never read again
    can_reopen: bool = False  # it can be opened again after a failure, and lose nothing
    release: Callable[[], None] = lambda: None  # frees what is kept from one opening to the next


class Outlet:
    """`write` never waits. Frames that the destination cannot take are counted in the summary."""

    def __init__(self, destination: Destination, summary: Summary) -> None:
        self.destination, self._summary = destination, summary
        self._depth = WAITING_PICTURES if destination.takes_pictures else WAITING_RESULTS
        self._waiting: Handoff[Drawn] = Handoff(keep_newest=self._depth)
        self._given = self.written = 0
        self._busy_since: float | None = None
        self._has_told_of_stall = False
        self.failure: BaseException | None = None  # cleared when a write succeeds again
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def is_stalled(self) -> bool:
        return self._busy_for() > STALL_SECONDS

    @property
    def problem(self) -> str:
        """Why it is not writing; empty if it is."""
        if self.is_stalled:
            return f"{self.destination.name} has stalled."
        return f"{self.destination.name} has failed." if self.failure else ""

    @property
    def is_filling_up(self) -> bool:
        """Whether it would gain from a pause before the next frame."""
        return 2 * self._waiting.waiting >= self._depth and not (self.is_stalled or self.failure)

    @property
    def has_given_up(self) -> bool:
        return not self._thread.is_alive()

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        if self.is_stalled and not self._has_told_of_stall:
            self._has_told_of_stall = True
            say_without_stalling(f"{self.destination.name} has stalled; the other outputs go on.")
        if not self.destination.takes_pictures:  # so that a long queue holds little memory
            frame, picture = replace(frame, image=NO_PICTURE), NO_PICTURE
        self._given += 1
        self._waiting.put((frame, result, picture))

    def finish(self) -> None:
        """Writes what is waiting, but leaves a destination that has stopped answering."""
        self._waiting.close()
        self._thread.join(STREAM_PATIENCE if self.destination.is_stream else 0)
        while not self.destination.is_stream and self._thread.is_alive():
            if self._busy_for() > FILE_PATIENCE:
                break
            self._thread.join(0.05)
        if self._thread.is_alive():
            self.failure = TokenrtError(f"{self.destination.name} stalled, and was not finished.")
            for _ in self._waiting:
                pass
        if lost := self._given - self.written:
            self._summary.unwritten[self.destination.name] = lost

    def raise_failure(self) -> None:
        """Call it after `finish`. A server that took frames and is now away is not an error."""
        is_only_away = self.destination.is_stream and self.destination.can_reopen and self.written
        if self.failure and not is_only_away:
            raise self.failure

    def _busy_for(self) -> float:
        since = self._busy_since
        return 0 if since is None else perf_counter() - since

    def _work(self) -> None:
        try:
            self._write_and_retry()
        finally:
            self.destination.release()

    def _write_and_retry(self) -> None:
        next_try = 0.0
        for first in self._waiting:
            if perf_counter() < next_try:
                continue
            try:
                self._write_from(first)
            except (TokenrtError, OSError) as error:
                self._fail(error)
                if not self.destination.can_reopen:
                    return
                next_try = perf_counter() + RETRY_SECONDS
            except BaseException as error:
                say_without_stalling(f"{self.destination.name} has failed: {error!r}")
                self.failure = error
                return
            finally:
                self._busy_since = None

    def _write_from(self, item: Drawn | None) -> None:
        """Opens the destination, and writes until the queue is closed."""
        with ExitStack() as files:
            self._busy_since = perf_counter()
            sink = self.destination.open(files)
            while item:
                self._busy_since = start = perf_counter()
                sink.write(*item)
                self._busy_since, end = None, perf_counter()
                self._summary.stages["write"].add(end - start)
                self._summary.stages["capture to output"].add(end - item[0].arrived)
                self.written += 1
                if self.failure or self._has_told_of_stall:
                    self.failure, self._has_told_of_stall = None, False
                    say_without_stalling(f"Writing to {self.destination.name} again.")
                item = self._waiting.get()
            self._busy_since = perf_counter()  # closing may stall too

    def _fail(self, error: TokenrtError | OSError) -> None:
        if isinstance(error, OSError):
            error = TokenrtError(f"Cannot write {self.destination.name}: {error.strerror}.")
        if not self.failure:
            outcome = "Trying again." if self.destination.can_reopen else "It gets no more frames."
            say_without_stalling(f"{error} {outcome}")
        self.failure = error
