"""Calibration images: a seeded sample of a folder or a video."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenrt.data.folders import open_folder
from tokenrt.data.images import fingerprint, list_files, read_image
from tokenrt.data.videos import spread_frames
from tokenrt.errors import TokenrtError
from tokenrt.preprocess import Fit, preprocess
from tokenrt.types import Size
from tokenrt.utils.console import say
from tokenrt.utils.files import digest, file_digest

FEWEST = 8
MOST, MOST_PIXELS = 256, 16_000_000


@dataclass(frozen=True)
class Sample:
    images: np.ndarray
    fingerprints: list[str]


def sample_key(source: Path) -> str:
    """A hash that changes whenever the images that would be sampled change."""
    if source.is_file():
        return file_digest(source)
    return digest([content_key(path) for path in _shuffled(source)[: 2 * MOST]])


def folder_key(folder: Path) -> str:
    return digest([(path.relative_to(folder), content_key(path)) for path in list_files(folder)])


def content_key(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError:  # the error is reported when the image is read
        return "unreadable"


def sample_images(source: Path | Sequence[Path], fit: Fit, size: Size) -> Sample:
    count = int(np.clip(MOST_PIXELS // (size[0] * size[1]), FEWEST, MOST))
    unreadable: list[Path] = []
    if isinstance(source, Path) and source.is_file():
        frames = spread_frames(source, count)
    else:
        frames = _readable(_shuffled(source), unreadable)
    images = {}
    for frame in frames:
        if frame.min() < frame.max():  # a blank frame says nothing about ranges
            images[fingerprint(frame)] = preprocess(frame, fit, size)
        if len(images) == count:
            break
    names = ", ".join(map(str, unreadable[:5]))
    if len(unreadable) > max(2, len(images) // 10):
        raise TokenrtError(f"{len(unreadable)} calibration images cannot be read: {names}")
    if unreadable:
        say(f"  Left out {len(unreadable)} that cannot be read: {names}")
    if len(images) < FEWEST:
        raise TokenrtError(
            f"Calibration needs at least {FEWEST} different images that are not blank, and found "
            f"{len(images)}. Give CALIB a few hundred like those that the model will see."
        )
    order = np.random.default_rng(0).permutation(len(images))  # so any prefix is a fair sample
    return Sample(np.stack(list(images.values()))[order], list(images))


def _shuffled(source: Path | Sequence[Path]) -> list[Path]:
    if isinstance(source, Path):
        data = open_folder(source)
        source = data.photos(data.first("train", "val", "test"))
    return [source[at] for at in np.random.default_rng(0).permutation(len(source))]


def _readable(paths: list[Path], unreadable: list[Path]) -> Iterator[np.ndarray]:
    for path in paths:
        try:
            yield read_image(path)
        except TokenrtError:
            unreadable.append(path)
