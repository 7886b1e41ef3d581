"""Video files and streams, decoded as a player shows them."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tokenrt.errors import MAX_IMAGE_PIXELS, TokenrtError
from tokenrt.utils.console import counted, say
from tokenrt.utils.urls import without_secrets

USUAL_RATE = 30.0
MOST_FAILED_READS = 100  # in a row; then the rest of the file is taken to be lost
SOUND_DELAY = 0.25  # seconds by which an encoder's priming may move the stated end
STATED_LENGTHS = ("mov", "matroska", "avi", "flv")  # other formats' durations are estimates

Picture = tuple[np.ndarray, float | None]  # BGR, and seconds from the start


@dataclass
class Damage:
    frames: int = 0  # that could not be decoded, or only in part
    is_cut: bool = False  # it ends before its own header says

    def __bool__(self) -> bool:
        return bool(self.frames or self.is_cut)

    def describe(self, name: str) -> str:
        faults = [f"has {counted(self.frames, 'damaged frame')}"] if self.frames else []
        if self.is_cut:
            faults.append("is cut short")
        return f"{name} {' and '.join(faults)}."


def usable_rate(rate: Any) -> float:
    """Fall back to USUAL_RATE: a container with no rate gives None, 0, NaN or its clock's rate."""
    return float(rate) if rate and math.isfinite(rate) and 0.01 < rate < 1000 else USUAL_RATE


class Video:
    """A file's path, or a stream's address with the (opening, reading) seconds to wait for it."""

    def __init__(
        self,
        place: Path | str,
        timeout: tuple[float, float] | None = None,
        frame_threads: bool = True,
    ) -> None:
        import av

        is_file = isinstance(place, Path)
        self.name = str(place) if is_file else without_secrets(str(place))
        self.damage, self._is_file = Damage(), is_file
        options = {} if is_file else {"rtsp_flags": "prefer_tcp"}
        target = str(Path(place).resolve() if is_file else place)
        try:
            self._container = av.open(
                target, options=options, timeout=timeout, metadata_errors="ignore"
            )
        except av.FFmpegError as error:  # whose own text repeats the address
            if not is_file:
                raise TokenrtError(f"Cannot open {self.name}: {error.strerror}.") from None
            raise TokenrtError(f"Cannot read {self.name} as a video: {error.strerror}.") from None
        stream: Any = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise TokenrtError(f"Cannot read {self.name} as a video: it has no picture.")
        self._stream: Any = stream
        self._size = self._stream.width, self._stream.height
        self._check_size(*self._size)
        self.rate = usable_rate(self._stream.average_rate or self._stream.guessed_rate)
        seconds = (self._container.duration or 0) / av.time_base
        self.count = self._stream.frames or round(seconds * self.rate) or None
        # Each frame thread adds a frame of delay, so streams use only slice threads.
        self._may_hide_errors = frame_threads and is_file
        self._stream.thread_type = "AUTO" if self._may_hide_errors else "SLICE"
        self._converter = av.video.reformatter.VideoReformatter()

    @property
    def comes_in_segments(self) -> bool:
        return self._container.format.name in ("hls", "dash")

    @property
    def has_time_stamps(self) -> bool:
        """FFmpeg makes them up, at 25 a second, for MJPEG and for raw H.264."""
        import av

        return av.format.Flags.no_timestamps not in av.format.Flags(self._container.format.flags)

    def close(self) -> None:
        self._container.close()

    def pictures(self) -> Iterator[Picture]:
        start = float((self._stream.start_time or 0) * self._stream.time_base)
        for frame in self.frames():
            yield self.shown(frame), None if frame.time is None else frame.time - start

    def frames(self) -> Iterator[Any]:
        """Yield every frame that can be decoded, and count the others in `damage`."""
        import av

        pending, last = 0, None
        for packet in itertools.chain(self.packets(), [None]):  # None drains the decoder
            pending += packet is not None and not packet.is_discard
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                frames = []
                if packet is not None or not self._may_hide_errors:
                    pending -= 1
                    self.damage.frames += 1
            for frame in frames:
                pending -= 1
                self.damage.frames += frame.is_corrupt
                frame.time_base, last = self._stream.time_base, frame.pts
                yield frame
        if pending > 0 and self._may_hide_errors:
            yield from self._frames_after(last)

    def packets(self) -> Iterator[Any]:
        import av

        failures, end, seen = 0, 0.0, 0
        while failures < (MOST_FAILED_READS if self._is_file else 1):
            try:
                for packet in self._container.demux():
                    stamp = packet.dts if packet.pts is None else packet.pts
                    if stamp is not None:  # of any stream, since the sound may outlast the picture
                        end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                    if packet.stream is self._stream and packet.size:
                        failures, seen = 0, seen + 1
                        yield packet
                break
            except av.FFmpegError:
                failures += 1
        self.damage.is_cut = bool(failures) or self._ends_early(end, seen)

    def shown(self, frame: Any) -> np.ndarray:
        """The frame in BGR with square pixels, rotated or mirrored by its display matrix."""
        self._check_size(frame.width, frame.height)
        image: Any = self._converter.reformat(frame, format="bgr24").to_ndarray()
        # The container's aspect ratio overrides the codec's, but only at the stream's first size.
        is_first_size = (frame.width, frame.height) == self._size
        owner = self._stream if is_first_size else self._stream.codec_context
        if (width := round(frame.width * (owner.sample_aspect_ratio or 1))) != frame.width:
            self._check_size(width, frame.height)
            image = cv2.resize(image, (max(1, width), frame.height))
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return np.ascontiguousarray(image)
        return _displayed(image, np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].T)

    def _frames_after(self, last: int | None) -> Iterator[Any]:
        """Decode the end again without frame threads, which lose the frames after an error."""
        import av

        with closing(Video(Path(self.name), frame_threads=False)) as again:
            with suppress(av.FFmpegError):  # then it reads from the start
                again._container.seek(last or 0, stream=again._stream)
            for frame in again.frames():
                if last is None or (frame.pts or 0) > last:
                    yield frame
            self.damage.frames += bool(again.damage.frames)

    def _ends_early(self, end: float, packets: int) -> bool:
        import av

        kind = self._container.format.name.split(",")[0]
        stated = (self._container.duration or 0) / av.time_base
        if kind == "avi":  # FFmpeg scales a cut file's duration down, but not its count
            stated = self._stream.frames / self.rate
        slack = 2.5 / self.rate + (0 if self._stream.frames else SOUND_DELAY)
        return kind in STATED_LENGTHS and packets != self._stream.frames and end < stated - slack

    def _check_size(self, width: int, height: int) -> None:
        if width * height > MAX_IMAGE_PIXELS:
            raise TokenrtError(
                f"{self.name} is past the limit of {MAX_IMAGE_PIXELS:,} pixels in a frame."
            )


def _displayed(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`matrix` takes a stored (x, y) to the one that is shown. Its scale is the pixels' ratio."""
    if not np.linalg.det(matrix):
        return np.ascontiguousarray(image)
    turn = matrix / np.hypot(*matrix)
    if np.abs(turn - np.rint(turn)).max() < 1e-3:
        if abs(turn[0, 0]) < 0.5:
            image, turn = cv2.transpose(image), turn[:, ::-1]
        across, down = turn[0, 0] < 0, turn[1, 1] < 0
        if across or down:
            image = cv2.flip(image, -1 if across and down else int(across))
        return np.ascontiguousarray(image)
    centre = (np.array(image.shape[1::-1]) - 1) / 2  # any other angle keeps the frame's size
    return cv2.warpAffine(image, np.c_[turn, centre - turn @ centre], image.shape[1::-1])


def spread_frames(path: Path, count: int | None = None) -> Iterator[np.ndarray]:
    """At most `count` frames from across a video; all of them if it is None."""
    wanted = None
    if count:
        with closing(Video(path)) as video:
            total = sum(1 for _ in video.packets())
        wanted = set(np.linspace(0, total - 1, count).round().tolist())
    with closing(Video(path)) as video:
        for index, frame in enumerate(video.frames()):
            if wanted is None or index in wanted:
                yield video.shown(frame)
    if video.damage:
        say(video.damage.describe(video.name))
