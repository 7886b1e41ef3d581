"""What the user names as SOURCE, opened."""

import glob
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit

from tokenrt.cuda.gpu import camera_names
from tokenrt.data.images import is_still, list_images, natural_order, only_images, read_image
from tokenrt.data.videos import Damage
from tokenrt.errors import MAX_IMAGE_PIXELS, TokenrtError
from tokenrt.preprocess import resize
from tokenrt.utils.console import say, say_without_stalling
from tokenrt.utils.urls import is_address, without_secrets
from tokenrt.video import gstreamer
from tokenrt.video.bursts import Timeline
from tokenrt.video.feeds import Feed, open_camera, open_file, open_network, open_pipeline
from tokenrt.video.frames import Frame, Source
from tokenrt.video.gstreamer import Resolution

RETRY_SECONDS = 60.0
IMAGES_PER_SECOND = 10.0
MOST_SOURCES = 32

Named = Source | str | int | Path
Connect = Callable[[], Feed | None]


@dataclass(frozen=True)
class _Patience:
    """How long a lost live source is tried again."""

    seconds: float
    from_the_start: bool  # one that is not there yet is waited for, and is no error


def open_sources(
    sources: Sequence[Named | None],
    resolution: Resolution | None = None,
    retry: float | None = None,
) -> list[Source]:
    """Open the sources, each under a unique name. A dead camera holds up none of the others."""
    if not 1 <= len(sources) <= MOST_SOURCES:
        raise TokenrtError(f"There are {len(sources)} sources; give 1 to {MOST_SOURCES}.")
    opened: dict[str, Source] = {}
    with ExitStack() as on_error:
        for at, each in enumerate(sources, 1):
            if not isinstance(each, Source):
                each = open_source(each, resolution, retry, wait=len(sources) > 1)
                on_error.enter_context(each)
            name = f"{each.name} ({at})" if each.name in opened else each.name
            opened[name] = replace(each, name=name)
        on_error.pop_all()
    return list(opened.values())


def open_source(
    source: str | int | Path | None = None,
    resolution: Resolution | None = None,
    retry: float | None = None,
    wait: bool = False,
) -> Source:
    """With no source, the first camera. `front=rtsp://...` names it.

    A lost one is tried for `retry` seconds. If that is infinite, or with `wait`, so is one that
    is not there yet.
    """
    if resolution and not 0 < resolution[0] * resolution[1] <= MAX_IMAGE_PIXELS:
        raise TokenrtError(f"RESOLUTION must have 1 to {MAX_IMAGE_PIXELS:,} pixels.")
    has_sensor = any(name.startswith("vi-output") for name in camera_names().values())  # Tegra's
    text = ("csi://0" if has_sensor else "0") if source is None else str(source)
    named = re.fullmatch(r"([A-Za-z][\w-]*)=(.+)", text, re.DOTALL)
    if named and (isinstance(source, Path) or os.path.lexists(text) or glob.glob(text)):  # noqa: PTH207
        named = None
    patience = _Patience(RETRY_SECONDS if retry is None else retry, wait or retry == inf)
    opened = _open(named[2] if named else text, resolution, patience)
    opened = replace(opened, name=named[1]) if named else opened
    if resolution is None:
        return opened

    def scaled(stop: Event) -> Iterator[Frame]:
        for frame in opened.frames(stop):
            fits = frame.image.shape[:2] == resolution[::-1]
            yield frame if fits else replace(frame, image=resize(frame.image, resolution[::-1]))

    return replace(opened, frames=scaled)


def _open(text: str, resolution: Resolution | None, patience: _Patience) -> Source:
    stream = partial(_stream, patience)
    name, path = without_secrets(text), Path(os.path.expanduser(text))  # noqa: PTH111 (it never raises)
    if re.fullmatch(r"[0-9]{1,3}|/dev/(video[0-9]+|v4l/.+)", text):
        return stream(f"camera {text}", lambda: open_camera(text, resolution))
    if found := re.fullmatch(r"\s*([a-zA-Z][\w+]*)(://.*?)\s*", text):
        return _address(found[1].lower() + found[2], resolution, patience)
    if os.path.isdir(path):  # noqa: PTH112 (a long pipeline is no error to it)
        return _images(name, list_images(path), path)
    if os.path.isfile(path):  # noqa: PTH113
        if is_still(path):
            return _images(name, [path], path.parent)
        return replace(stream(name, lambda: open_file(path, resolution), False), files=(path,))
    if " ! " in text or re.match(r"\w+src\b([^.]*$| )", text):
        gstreamer.require_gstreamer("A pipeline")
        pipeline, live = gstreamer.with_sink(text), gstreamer.is_live_pipeline(text)
        opened = stream(name, lambda: open_pipeline(pipeline), live, ends="num-buffers" in text)
        return replace(opened, files=gstreamer.files_read_by(text))
    if is_address(text):
        raise TokenrtError(f"{name} is not a whole address. Begin it with rtsp:// or the like.")
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (it may be absolute)
    if not (images := only_images(sorted(filter(Path.is_file, matches), key=natural_order))):
        raise TokenrtError(f"There is no file, folder or matching image {name}.")
    return _images(name, images, Path(os.path.commonpath([each.parent for each in images])))


def _address(address: str, resolution: Resolution | None, patience: _Patience) -> Source:
    scheme, name = address.partition(":")[0], without_secrets(address)
    if scheme == "file":
        return _open(str(Path("/", unquote(urlsplit(address).path))), resolution, patience)
    if scheme == "csi":
        pipeline = gstreamer.csi_pipeline(address, resolution)
        gstreamer.require_gstreamer(address)
        return _stream(patience, address, lambda: open_pipeline(pipeline))
    live = None if scheme.startswith("http") else True
    return _stream(patience, name, lambda: open_network(address, resolution), live)


def _images(name: str, paths: list[Path], base: Path) -> Source:
    if not paths:
        raise TokenrtError(f"There are no images in {name}.")

    damage = Damage()

    def frames(stop: Event) -> Iterator[Frame]:
        for index, path in enumerate(paths):
            try:
                image = read_image(path)
            except TokenrtError as error:
                if len(paths) == 1:
                    raise
                say(f"{error} It is left out.")
                damage.frames += 1
                continue
            yield Frame(image, index, index / IMAGES_PER_SECOND, str(path.relative_to(base)))

    return Source(name, frames, False, IMAGES_PER_SECOND, len(paths), tuple(paths), damage)


def _stream(
    patience: _Patience, name: str, connect: Connect, live: bool | None = True, ends: bool = False
) -> Source:
    """With `live` None, it is live unless it knows its length.

    A source that may be waited for connects only on its own thread, so it delays nothing else.
    """
    stream = _Stream(name, connect, patience.seconds, live, ends)
    if live is False or not patience.from_the_start:
        stream.connect_now()
    source = Source(name, stream.frames, True, release=stream.release, learned=stream.learned)
    return replace(source, **stream.learned)


class _Stream:
    def __init__(
        self, name: str, connect: Connect, retry: float, live: bool | None, ends: bool
    ) -> None:
        self._name, self._connect, self._retry = name, connect, retry
        self._live, self._ends = live, ends
        self._unread: list[Feed] = []  # one that is open, and that no thread has taken yet
        self.learned: dict[str, Any] = {}  # see `Source`

    def connect_now(self) -> None:
        if not (feed := self._connect()):
            raise TokenrtError(
                f"Cannot open {self._name}: it gives no frame. Check it, or run `tokenrt doctor`."
            )
        self._unread.append(feed)
        self._learn(feed)

    def release(self) -> None:
        while self._unread:
            self._unread.pop().close()

    def frames(self, stop: Event) -> Iterator[Frame]:
        feed = self._unread.pop() if self._unread else _attempt(self._connect)
        if not (feed := feed or self._reconnected(stop, "Cannot open")):
            return
        self._learn(feed)
        for frame in self._live_frames(feed, stop) if self._live else _file_frames(feed):
            if stop.is_set():
                return
            yield frame

    def _learn(self, feed: Feed) -> None:
        if self._live is None:
            self._live = not feed.count
        self.learned.update(live=self._live, rate=feed.rate, longest_gap=feed.longest_gap)
        if not self._live:
            self.learned.update(count=feed.count, damage=feed.damage)

    def _live_frames(self, feed: Feed | None, stop: Event) -> Iterator[Frame]:
        indices, timeline = itertools.count(), Timeline()
        while feed:
            with closing(feed):
                for image, stamp in feed.pictures:
                    frame = Frame(image, next(indices), time.time())
                    if feed.has_time_stamps:
                        frame = replace(frame, position=timeline.place(stamp, frame.arrived))
                    yield frame
            timeline.reconnect()
            feed = None if self._ends else self._reconnected(stop, "Lost")

    def _reconnected(self, stop: Event, news: str) -> Feed | None:
        """None if it was asked to stop."""
        span = "" if self._retry == inf else f" for {self._retry:.0f} s"
        if not stop.is_set():
            say_without_stalling(f"{news} {self._name}; trying again{span}.")
        deadline = time.monotonic() + self._retry
        while not stop.wait(0.5):
            if feed := _attempt(self._connect):
                say_without_stalling(f"{self._name} is back.")
                return feed
            if time.monotonic() > deadline:
                raise TokenrtError(f"{self._name} sent no frame{span}.")
        return None


def _file_frames(feed: Feed) -> Iterator[Frame]:
    """Frames are timed by their time stamps, since a phone's frame rate varies."""
    seconds = -1 / feed.rate
    with closing(feed):
        for index, (image, stamp) in enumerate(feed.pictures):
            seconds = stamp if stamp is not None and stamp > seconds else seconds + 1 / feed.rate
            yield Frame(image, index, seconds)


def _attempt(connect: Connect) -> Feed | None:
    with suppress(TokenrtError):
        return connect()
    return None
