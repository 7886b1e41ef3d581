"""Writes outputs in segments, and deletes the oldest to stay within KEEP and within the disk."""

import os
import shutil
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from threading import Lock
from typing import Protocol

import numpy as np

from tokenrt.result import Result
from tokenrt.utils.console import say_without_stalling
from tokenrt.video.frames import Frame, Sink
from tokenrt.video.segments import earlier_segments, segment_path
from tokenrt.video.sinks import LISTING, frames_in

FILLED = 0.9  # of the room; the rest is for the next frames, and for containers' indices
OPEN_SHARE = 0.25  # of the room, for all the segments being written


class CountingSink(Sink, Protocol):
    @property
    def written(self) -> int: ...


@dataclass(frozen=True)
class _Segment:
    path: Path
    frame_suffix: str  # of our files in it, if it is a folder
    device: int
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
        with suppress(OSError):  # if it stays, nothing in it is ours any more
            (self.path / LISTING).touch()


@dataclass(eq=False)
class _Disk:
    """One file system. Only outputs on it touch it, so a stalled disk holds up no other."""

    used: int = 0  # bytes of segments
    condemned: deque[_Segment] = field(default_factory=deque)
    in_use: Lock = field(default_factory=Lock)
    is_known_full: bool = False
    # Bytes that were deleted and have not come free, as under a snapshot. If they did not count
    # as room, each frame would delete another tenth of the recordings, and gain nothing.
    owed: int = 0
    last_free: int = 0

    def room(self, place: Path) -> int:
        """The bytes that segments may take here, counting those that are already stored."""
        free = shutil.disk_usage(place).free
        self.owed, self.last_free = max(0, self.owed - max(0, free - self.last_free)), free
        return self.used + free + self.owed

    def delete_condemned(self, place: Path) -> bool:
        """Delete the segments that are marked. Returns whether there were any."""
        if not self.condemned:
            return False
        self.room(place)  # `room` then sees what comes free, apart from what is written
        while self.condemned:
            (segment := self.condemned.popleft()).delete()
            self.owed += segment.size
        self.room(place)
        return True


class Keeper:
    """The cap is over all outputs' segments, those of earlier runs included.

    `outputs` gives the suffix of each one's frames, or "" if it is no folder of frames.
    """

    def __init__(self, cap: int | None, outputs: Mapping[Path, str]) -> None:
        self._cap, self._outputs, self._lock = cap, outputs, Lock()
        earlier = earlier_segments(outputs)
        self._numbers = {output: max(earlier[output], default=0) for output in outputs}
        self._whole: deque[_Segment] = deque()  # the oldest first
        self._open: dict[Path, tuple[_Disk, int]] = {}  # with the size, by output
        self._disks: defaultdict[int, _Disk] = defaultdict(_Disk)
        if not cap:
            return
        aged = [
            (age, segment, outputs[output])
            for output, segments in earlier.items()
            for age, segment in enumerate(reversed(segments.values()))
        ]
        for _, segment, frame_suffix in sorted(aged, key=lambda each: -each[0]):
            self._add_whole(_Segment.at(segment, frame_suffix))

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
        device = place.stat().st_dev
        with self._lock:
            disk = self._disks[device]
            disk.used += size - self._open.get(output, (disk, 0))[1]
            self._open[output] = disk, size
            self._condemn(list(self._disks.values()), self._cap)
        with disk.in_use:
            disk.delete_condemned(place)
            room = disk.room(place)
            with self._lock:
                self._condemn([disk], room)
            if disk.delete_condemned(place) and not disk.is_known_full:
                disk.is_known_full = True
                say_without_stalling(
                    f"The disk of {output} has room for only {room / 1e6:,.0f} MB of segments, "
                    "which is less than KEEP. The oldest are deleted to stay within that."
                )
        return size > min(self._cap, room or inf) * OPEN_SHARE / len(self._outputs)

    def end(self, output: Path, segment: Path) -> None:
        if self._cap:
            whole = _Segment.at(segment, self._outputs[output])
            with self._lock:
                disk, size = self._open.pop(output)
                disk.used -= size
                self._add_whole(whole)

    def _add_whole(self, segment: _Segment | None) -> None:
        if segment:
            self._whole.append(segment)
            self._disks[segment.device].used += segment.size

    def _condemn(self, disks: list[_Disk], room: int) -> None:
        """Marks the oldest segments on these disks, for each disk's own outputs to delete."""
        while sum(disk.used for disk in disks) > FILLED * room:
            oldest = next((x for x in self._whole if self._disks[x.device] in disks), None)
            if oldest is None:
                return
            self._whole.remove(oldest)
            self._disks[oldest.device].used -= oldest.size
            self._disks[oldest.device].condemned.append(oldest)


class Segments:
    """A sink that splits one output into numbered segments."""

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
