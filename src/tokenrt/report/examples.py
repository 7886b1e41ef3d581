"""What a report runs on: a labelled folder, plain images, or a video."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tokenrt.bundle.manifest import Manifest
from tokenrt.data.folders import open_folder
from tokenrt.data.images import is_still, read_image
from tokenrt.data.layouts.tree import WHOLE
from tokenrt.data.videos import Video, spread_frames
from tokenrt.errors import TokenrtError

ReadExample = Callable[[], tuple[np.ndarray, np.ndarray | None]]


@dataclass(frozen=True)
class Examples:
    place: Path
    count: int | None
    items: Iterable[tuple[str, ReadExample]]  # (name, reader), so reading can run in parallel
    run_length: int = 1  # this many consecutive frames are alike, and count as one sample


def open_examples(data: Path, manifest: Manifest) -> Examples:
    if data.is_file() and not is_still(data):
        frames = enumerate(spread_frames(data))
        items = ((f"frame {at}", partial(_unlabelled, each)) for at, each in frames)
        with closing(Video(data)) as video:
            return Examples(data, None, items, max(1, round(video.rate)))  # one second
    if data.is_file():
        return Examples(data, 1, [(data.name, partial(_unlabelled, data))])
    opened = open_folder(data)
    splits = [each for each in ("test", "val", "train", WHOLE) if each in opened.splits]
    labelled = (opened.dataset(manifest.task, split) for split in splits)
    if dataset := next(filter(None, labelled), None):
        dataset, split = dataset.relabelled(manifest.labels), dataset.split
        paths = [example.path for example in dataset.examples]
        reads: list[ReadExample] = [partial(dataset.read, at) for at in range(len(paths))]
    else:
        paths = opened.photos(split := next(iter(splits), WHOLE))
        reads = [partial(_unlabelled, path) for path in paths]
    if not paths:
        raise TokenrtError(f"There are no images in {data}.")
    folder = data / split
    names = (
        str(path.relative_to(folder if path.is_relative_to(folder) else data)) for path in paths
    )
    return Examples(folder, len(paths), zip(names, reads, strict=True))


def _unlabelled(image: Path | np.ndarray) -> tuple[np.ndarray, None]:
    return read_image(image) if isinstance(image, Path) else image, None
