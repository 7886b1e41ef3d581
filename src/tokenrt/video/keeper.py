"""Writes outputs in segments, and deletes the oldest to stay within KEEP and within the disk."""

import os
import shutil
import stat
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from threading import Lock
from typing import Protocol

import numpy as np

from tokenrt.console import say_without_stalling
from tokenrt.result import Result
from tokenrt.video.frames import Frame, Sink
from tokenrt.video.segments import earlier_segments, segment_path
from tokenrt.video.sinks import frames_in

FILLED = 0.9  # of the room; the rest is for the next frames, and for containers' indices
OPEN_SHARE = 0.25  # of the room, for all the segments being written


class CountingSink(Sink, Protocol):
    @property
    def written(self) -> int: ...


@dataclass(frozen=True)
class _Segment:
    path: Path
    frame_suffix: str  # of our files in it, if it is a folder
    disk: int
    size: int

    @classmethod
    def at(cls, path: Path, frame_suffix: str) -> "_Segment | None":
        """None if it is gone, or is a link: then it is the user's."""
        with suppress(FileNotFoundError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                return cls(path, "", status.st_dev, status.st_size)
            if stat.S_ISDIR(status.st_mode) and frame_suffix:
                size = sum(each.lstat().st_size for each in frames_in(path, frame_suffix))
                return cls(path, frame_suffix, status.st_dev, size)
        return None

    def delete(self) -> None:
        """A folder stays if it holds anything that we did not write."""
        if not self.frame_suffix:
            self.path.unlink(missing_ok=True)
            return
        for file in frames_in(self.path, self.frame_suffix):
            file.unlink(missing_ok=True)
        for folder, _, _ in os.walk(self.path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()


class Keeper:
    """The cap is over all outputs' segments, those of earlier runs included.

    `outputs` gives the suffix of each one's frames, or "" if it is no folder of frames.
    """

    def __init__(self, cap: int | None, outputs: Mapping[Path, str]) -> None:
        self._cap, self._outputs, self._lock = cap, outputs, Lock()
        earlier = earlier_segments(outputs)
        self._numbers = {output: max(earlier[output], default=0) for output in outputs}
        self._whole: deque[_Segment] = deque()  # the oldest first
        self._open: dict[Path, tuple[int, int]] = {}  # the disk and the size, by output
        self._used: Counter[int] = Counter()  # bytes, by disk
        self._has_told_of_disk = False
        if not cap:
            return
        aged = [
            (age, segment, outputs[output])
            for output, segments in earlier.items()
            for age, segment in enumerate(reversed(segments.values()))
        ]
        for _, segment, frame_suffix in sorted(aged, key=lambda each: -each[0]):
            self._add_whole(segment, frame_suffix)

    def begin(self, output: Path) -> Path:
        """Makes room, and gives the path of the output's next segment."""
        self._numbers[output] += 1
        segment = segment_path(output, self._numbers[output])
        self.grow(output, segment, 0)
        segment.parent.mkdir(parents=True, exist_ok=True)
        return segment

    def grow(self, output: Path, segment: Path, size: int) -> bool:
        """Notes the size of a segment that is being written. True if it must now be ended."""
        if not self._cap:
            return False
        place = next(filter(Path.exists, segment.absolute().parents))
        disk = place.stat().st_dev
        with self._lock:
            self._used[disk] += size - self._open.get(output, (disk, 0))[1]
            self._open[output] = disk, size
            room = self._used[disk] + shutil.disk_usage(place).free
            self._trim(None, self._cap)
            if self._trim(disk, room) and not self._has_told_of_disk:
                self._has_told_of_disk = True
                say_without_stalling(
                    f"The disk of {output} has room for only {room / 1e6:,.0f} MB of segments, "
                    "which is less than KEEP. The oldest are deleted to stay within that."
                )
        return size > min(self._cap, room or inf) * OPEN_SHARE / len(self._outputs)

    def end(self, output: Path, segment: Path) -> None:
        if self._cap:
            with self._lock:
                disk, size = self._open.pop(output)
                self._used[disk] -= size
                self._add_whole(segment, self._outputs[output])

    def _add_whole(self, path: Path, frame_suffix: str) -> None:
        if segment := _Segment.at(path, frame_suffix):
            self._whole.append(segment)
            self._used[segment.disk] += segment.size

    def _trim(self, disk: int | None, room: int) -> bool:
        """Deletes the oldest on that disk, or with None on any. True if it deleted one."""
        has_deleted = False
        while (self._used.total() if disk is None else self._used[disk]) > FILLED * room:
            oldest = next((each for each in self._whole if disk in (None, each.disk)), None)
            if oldest is None:
                break
            self._whole.remove(oldest)
            self._used[oldest.disk] -= oldest.size
            oldest.delete()
            has_deleted = True
        return has_deleted


class Segments:
    """One output, as a sink."""

    def __init__(
        self,
        output: Path,
        seconds: float,
        keeper: Keeper,
        open_sink: Callable[[Path, ExitStack], CountingSink],
    ) -> None:
        self._output, self._seconds, self._keeper = output, seconds, keeper
        self._open_sink, self._files = open_sink, ExitStack()
        self._sink: CountingSink | None = None
        self._start = 0.0

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        if self._sink and abs(frame.time - self._start) >= self._seconds:  # a clock may be set back
            self.close()
        if not self._sink:
            self._segment, self._start = self._keeper.begin(self._output), frame.time
            self._files.callback(self._keeper.end, self._output, self._segment)
            self._files.callback(_remove_if_empty, self._segment)
            self._sink = self._open_sink(self._segment, self._files)
        self._sink.write(frame, result, picture)
        if self._keeper.grow(self._output, self._segment, self._sink.written):
            self.close()

    def close(self) -> None:
        self._sink = None
        self._files.close()


def _remove_if_empty(segment: Path) -> None:
    """A full disk would otherwise gain an empty segment at each try."""
    with suppress(OSError):
        if segment.is_dir():
            segment.rmdir()
        elif not segment.stat().st_size:
            segment.unlink()
