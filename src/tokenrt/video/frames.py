"""What passes from a source to the outputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from tokenrt.data.videos import Damage
from tokenrt.preprocess import as_bgr
from tokenrt.result import Result

LONGEST_GAP = 5.0


@dataclass(frozen=True)
class Frame:
    image: np.ndarray
    index: int  # counts dropped frames too
    time: float  # seconds into a file, or Unix time for a live source
    file: str | None = None  # for images, the path below the source's folder
    arrived: float = field(default_factory=perf_counter)
    source: str = ""  # the source's name
    position: float | None = None  # seconds into a live stream that has time stamps of its own


Drawn = tuple[Frame, Result, np.ndarray]  # with the picture that shows the result


@dataclass(frozen=True)
class Source:
    name: str  # safe to show: it holds no password
    frames: Callable[[Event], Iterator[Frame]]  # the event asks it to stop
    live: bool = False
    rate: float = 30.0
    count: int | None = None
    files: tuple[Path, ...] = ()
    damage: Damage = field(default_factory=Damage)  # grows as it is read
    release: Callable[[], None] = lambda: None  # closes a camera that was opened and never read
    # The fields above that are known only once `frames` has connected, such as `live` for HTTP.
    learned: dict[str, Any] = field(default_factory=dict)
    longest_gap: float = LONGEST_GAP  # seconds with no frame, after which it has stalled
    _closed: Event = field(default_factory=Event)

    def __iter__(self) -> Iterator[Frame]:
        for frame in self.frames(self._closed):
            yield replace(frame, image=as_bgr(frame.image), source=self.name)
            if self._closed.is_set():
                return

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self.release()


class Sink(Protocol):
    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None: ...
