"""Video files, through PyAV: OpenCV's writer has no time stamps, and a kill ruins its MP4."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.preprocess import letterbox
from tokenrt.result import Result
from tokenrt.utils.files import is_stream, sync
from tokenrt.utils.urls import without_secrets
from tokenrt.video.frames import Frame, Source
from tokenrt.video.sinks import Appender

_H264 = ("libx264", {"preset": "ultrafast", "crf": "23", "tune": "zerolatency"})
CODECS = {
    **dict.fromkeys((".mp4", ".mov", ".mkv", ".ts", ".avi"), _H264),
    ".webm": ("libvpx", {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "8M"}),
}
FORMATS = {**{each: each[1:] for each in CODECS}, ".mkv": "matroska", ".ts": "mpegts"}
# A live file is written in pieces of a second, each of which plays without the rest.
LIVE_OPTIONS = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": "1000000",
    "cluster_time_limit": "1000",
    "flush_packets": "1",
}
RTSP_OPTIONS = {"rtsp_transport": "tcp", "timeout": "5000000"}
CLOCK = Fraction(1, 90000)


class Recorder:
    def __init__(self, path: Path | str, suffix: str, source: Source) -> None:
        """A pipe or a device with no suffix gets MPEG-TS. A string is an RTSP address."""
        self._path, self._suffix, self._source = path, suffix.lower() or ".ts", source
        self._is_stream = isinstance(path, str) or is_stream(path)
        self._pipe = ExitStack()
        self._container: Any = None
        self._stream: Any = None
        self._stamp, self._synced = -1, 0.0
        self.written = 0  # bytes, with those that the muxer still holds

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        self.record(frame, picture)

    def record(self, frame: Frame, picture: np.ndarray) -> None:
        import av

        with _as_our_error(self._path):
            if self._container is None:
                self._open(picture, frame)
            planes: Any = cv2.cvtColor(_fitted(picture, self._size), cv2.COLOR_BGR2YUV_I420)
            image = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            # Time stamps, not a fixed rate, so that dropped frames do not speed a recording up.
            seconds = self._time_of(frame) - self._start
            self._stamp = image.pts = max(self._stamp + 1, round(seconds / self._clock))
            image.time_base = self._clock
            packets = self._stream.encode(image)
            self.written += sum(packet.size for packet in packets)
            self._container.mux(packets)
        if self._source.live and not self._is_stream and seconds > self._synced + 2:
            sync(Path(self._path))
            self._synced = seconds

    def close(self) -> None:
        with self._pipe, _as_our_error(self._path):
            if self._container is not None:
                try:
                    self._container.mux(self._stream.encode(None))
                finally:
                    self._container.close()

    def _time_of(self, frame: Frame) -> float:
        if not self._source.live:
            return frame.time
        return frame.arrived if frame.position is None else frame.position

    def _open(self, picture: np.ndarray, first: Frame) -> None:
        import av

        suffix, rate = (
            self._suffix,
            Fraction(self._source.rate).limit_denominator(1001),
        )
        self._size = (
            picture.shape[0] + picture.shape[0] % 2,
            picture.shape[1] + picture.shape[1] % 2,
        )
        self._start, self._clock = self._time_of(first), 1 / rate if suffix == ".avi" else CLOCK
        if isinstance(self._path, str):
            container = av.open(self._path, "w", "rtsp", container_options=RTSP_OPTIONS)
        else:
            options = LIVE_OPTIONS if self._source.live or self._is_stream else {}
            target: Any = str(self._path.absolute())
            if self._is_stream:  # PyAV's own file would hold Python's global lock while it waits
                target = self._pipe.enter_context(closing(Appender(self._path)))
            container = av.open(target, "w", FORMATS[suffix], container_options=options)
        codec, settings = CODECS.get(suffix, _H264)
        self._stream = container.add_stream(codec, rate=rate, options=dict(settings))
        self._stream.height, self._stream.width = self._size
        self._stream.pix_fmt = "yuv420p"
        self._stream.codec_context.time_base = self._stream.time_base = self._clock
        self._stream.codec_context.gop_size = 60
        self._stream.codec_context.colorspace = 6  # BT.601, as OpenCV converts
        self._container = container


@contextmanager
def _as_our_error(path: Path | str) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        if isinstance(path, str):  # FFmpeg's own error holds the password
            name = without_secrets(path)
            raise TokenrtError(f"Cannot publish to {name}: {error.strerror}.") from None
        raise TokenrtError(
            f"Cannot write a {path.suffix} video in {path.parent}: {error.strerror}."
        ) from error


def _fitted(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """An odd side is padded, and a frame of another size is centred."""
    spare = np.subtract(size, picture.shape[:2])
    if not spare.any():
        return picture
    if set(spare) <= {0, 1}:
        return cv2.copyMakeBorder(picture, 0, int(spare[0]), 0, int(spare[1]), cv2.BORDER_REPLICATE)
    return letterbox(picture, size)
