"""Results, masks and pictures, written as JSON Lines, PGM and image files."""

import io
import json
import os
import re
import select
from collections import defaultdict
from pathlib import Path
from threading import Lock
from typing import Any

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tokenrt.paint import Paint
from tokenrt.result import UNLABELLED, Result
from tokenrt.utils.files import open_to_append, write_whole
from tokenrt.version import __version__
from tokenrt.video.frames import Frame
from tokenrt.video.style import Paints

FRAME_SUFFIXES = {"masks": ".png", "out": ".jpg"}
LISTING = ".frames"  # in a segment's folder: the names of the files that we wrote

_stream_locks: defaultdict[Path, Lock] = defaultdict(Lock)


class Appender:
    """Writes each record whole and at once, since several sources may share a pipe."""

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self._file, self._lock = open_to_append(path), _stream_locks[path] if is_shared else Lock()
        self.written = 0

    def write(self, record: bytes) -> None:
        with self._lock:
            left = memoryview(record)
            while left:
                try:
                    left = left[os.write(self._file.fileno(), left) :]
                except BlockingIOError:  # whoever started us made the descriptor non-blocking
                    select.select([], [self._file], [])
        self.written += len(record)

    def close(self) -> None:
        self._file.close()


def _origin(frame: Frame, result: Result) -> dict[str, Any]:
    origin = {"source": frame.source, "frame": frame.index, "time": round(frame.time, 4)}
    if frame.file:
        origin["file"] = frame.file
    return origin | {"bundle": result.bundle, "tokenrt": __version__}


class MaskStream:
    """A binary PGM for each frame. Its header's comment is JSON, and so one line."""

    def __init__(self, file: Appender) -> None:
        self._file = file

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        height, width = result.mask.shape
        header = f"P5\n# {json.dumps(_origin(frame, result))}\n{width} {height}\n255\n"
        self._file.write(header.encode() + result.mask.tobytes())


class JsonLines:
    def __init__(self, file: Appender) -> None:
        self._file = file

    @property
    def written(self) -> int:
        return self._file.written

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        line = _origin(frame, result)
        if result.is_mask:
            shares = {at: round(each, 5) for at, each in result.shares.items()}
            if UNLABELLED in shares:
                line["unlabelled"] = shares.pop(UNLABELLED)
            line["classes"] = [{"label": result.labels[at], "share": shares[at]} for at in shares]
        else:
            line["label"] = result.label
            line["top"] = [
                {"label": name, "probability": round(each, 5)} for name, each in result.top()
            ]
        self._file.write(f"{json.dumps(line)}\n".encode())


class ImageFile:
    def __init__(self, path: Path, suffix: str) -> None:
        self._path, self._suffix = path, suffix

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        write_whole(self._path, cv2.imencode(self._suffix, picture)[1].tobytes())


class ImageFolder:
    """Files are named after their source images, or numbered."""

    def __init__(self, folder: Path, masks: Paints | None, keeps_listing: bool) -> None:
        """With `masks` it writes masks in those colours, and otherwise pictures."""
        self._folder, self._masks, self._keeps_listing = folder, masks, keeps_listing
        self.written = 0
        self._taken: set[Path] = set()

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        suffix = FRAME_SUFFIXES["masks" if self._masks else "out"]
        path = (self._folder / (frame.file or f"{frame.index:06d}")).with_suffix(suffix)
        if frame.file:
            while path in self._taken:  # a.jpg and a.png
                path = path.with_stem(path.stem + Path(frame.file).suffix)
            self._taken.add(path)
        if self._masks:
            content = _palette_png(result.mask, self._masks[result.bundle], _origin(frame, result))
        else:
            content = cv2.imencode(suffix, picture)[1].tobytes()
        if self._keeps_listing:  # so that KEEP can tell it from a file of the user's
            self._folder.mkdir(exist_ok=True)
            with (self._folder / LISTING).open("ab") as names:
                self.written += names.write(os.fsencode(path.relative_to(self._folder)) + b"\0")
        write_whole(path, content)
        self.written += len(content)


def frames_in(folder: Path, suffix: str) -> list[Path]:
    """The files that an `ImageFolder` has written in a segment's folder, and no others."""
    held = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    if (listing := folder / LISTING).is_file():
        ours = {listing, *(folder / os.fsdecode(x) for x in listing.read_bytes().split(b"\0"))}
    else:  # it was written without KEEP, or by an earlier release
        numbered = re.compile(f"[0-9]{{6,}}{re.escape(suffix)}")
        ours = {path for path in held if path.parent == folder and numbered.fullmatch(path.name)}
    return [
        path for path in held if path in ours or path.name.startswith((".partial-", ".writing-"))
    ]


def _palette_png(mask: np.ndarray, paint: Paint, origin: dict[str, Any]) -> bytes:
    """Its pixels are class indices, and a viewer shows the overlay's colours."""
    image, file = Image.fromarray(mask), io.BytesIO()
    image.putpalette(paint.colours[:, ::-1].tobytes())
    text = PngInfo()
    text.add_text("Comment", json.dumps(origin))
    image.save(file, "PNG", compress_level=1, pnginfo=text)
    return file.getvalue()
