"""Cameras, pipelines, streams and files, each opened as far as its first picture."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2

from tokenrt.cuda.gpu import JETSON_RELEASE
from tokenrt.data.videos import Damage, Picture, Video, usable_rate
from tokenrt.errors import TokenrtError
from tokenrt.utils.urls import is_rtsp
from tokenrt.video import gstreamer
from tokenrt.video.frames import LONGEST_GAP
from tokenrt.video.gstreamer import Resolution

TIMEOUT_MS = int(1000 * LONGEST_GAP)
SEGMENTED_TIMEOUT = 30.0  # seconds
# Before 4.7, OpenCV's GStreamer takes no time-outs.
MODERN_OPENCV = tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 7)


@dataclass(frozen=True)
class Feed:
    pictures: Iterator[Picture]
    close: Callable[[], None]
    rate: float
    count: int | None
    damage: Damage = field(default_factory=Damage)
    has_time_stamps: bool = False  # if so, a live stream's bursts are spread out by them
    longest_gap: float = LONGEST_GAP


def open_camera(text: str, resolution: Resolution | None) -> Feed | None:
    _silence_opencv()
    capture = cv2.VideoCapture(f"/dev/video{text}" if text.isdigit() else text, cv2.CAP_V4L2)
    # Uncompressed, USB 2 carries only 10 frames/s at 720p.
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    axes = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
    for axis, length in zip(axes, resolution or (), strict=False):
        capture.set(axis, length)
    return _captured(capture)


def open_pipeline(pipeline: str) -> Feed | None:
    _silence_opencv()
    waits = [
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        2 * TIMEOUT_MS,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
        TIMEOUT_MS,
    ]
    return _captured(cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER, waits if MODERN_OPENCV else []))


def open_network(address: str, resolution: Resolution | None) -> Feed | None:
    if _can_decode_in_hardware() and is_rtsp(address):
        pipeline = gstreamer.decoder_pipeline(address, resolution, True)
        if feed := open_pipeline(pipeline):
            return feed
    gap = LONGEST_GAP
    video = Video(address, (2 * LONGEST_GAP, gap))
    if video.comes_in_segments:  # it is silent between segments, so it needs a longer timeout
        video.close()
        gap = SEGMENTED_TIMEOUT
        video = Video(address, (2 * LONGEST_GAP, gap))
    feed = Feed(video.pictures(), video.close, video.rate, video.count, video.damage)
    return _started(replace(feed, has_time_stamps=video.has_time_stamps, longest_gap=gap))


def open_file(path: Path, resolution: Resolution | None) -> Feed:
    video = Video(path)
    pictures = video.pictures()
    if _can_decode_in_hardware() and _is_shown_as_stored(path):
        pictures = _in_hardware_first(
            video, gstreamer.decoder_pipeline(path.resolve().as_uri(), resolution, False)
        )
    if feed := _started(Feed(pictures, video.close, video.rate, video.count, video.damage)):
        return feed
    raise TokenrtError(f"Cannot read {path} as a video: no frame of it can be decoded.")


def _in_hardware_first(video: Video, pipeline: str) -> Iterator[Picture]:
    """The hardware decoder may give nothing, or stop at damage. Software goes on from there."""
    shown, position = 0, -1.0
    if hardware := open_pipeline(pipeline):
        try:
            for image, seconds in hardware.pictures:
                shown, position = shown + 1, max(seconds or 0, shown / video.rate - 1 / video.rate)
                yield image, seconds
        finally:
            hardware.close()
    if shown != video.count:
        for at, (image, seconds) in enumerate(video.pictures()):
            if at >= shown if seconds is None else seconds > position + 0.5 / video.rate:
                yield image, seconds


def _is_shown_as_stored(path: Path) -> bool:
    """Whether it has no rotation and square pixels, as the hardware pipeline assumes."""
    video = Video(path)
    try:
        frame = next(video.frames(), None)
        if frame is None or frame.side_data.get("DISPLAYMATRIX") is not None:
            return False
        return bool(video.shown(frame).shape[1] == frame.width)
    finally:
        video.close()


def _captured(capture: cv2.VideoCapture) -> Feed | None:
    def pictures() -> Iterator[Picture]:
        while (read := capture.read())[0]:
            yield read[1], capture.get(cv2.CAP_PROP_POS_MSEC) / 1000

    rate, count = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    return _started(Feed(pictures(), capture.release, usable_rate(rate), max(count, 0) or None))


def _started(feed: Feed) -> Feed | None:
    """NVIDIA's camera and decoder elements open without complaint, and may then give nothing."""
    if (first := next(feed.pictures, None)) is None:
        feed.close()
        return None
    return replace(feed, pictures=itertools.chain([first], feed.pictures))


def _can_decode_in_hardware() -> bool:
    return JETSON_RELEASE.exists() and gstreamer.has_gstreamer()


def _silence_opencv() -> None:
    """OpenCV's logs repeat our errors, and would print a stream's password."""
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # it moved in OpenCV 4.13
