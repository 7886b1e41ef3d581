"""Outputs in numbered segments.

They are numbered and not dated, since a board without a battery starts with the wrong date.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

# What all segments of one output share: the folder, and the name on either side of the number.
Series = tuple[Path, str, str]

_SEGMENT = re.compile(r"(.*)segment-([0-9]{6,})(.*)", re.DOTALL)


def segment_path(output: Path, number: int) -> Path:
    name = f"segment-{number:06d}"
    is_file = output.suffix and not output.is_dir()
    return output.with_stem(f"{output.stem}.{name}") if is_file else output / name


def series_of(segment: Path) -> Series | None:
    found = _SEGMENT.fullmatch(segment.name)
    return (segment.parent, found[1], found[3]) if found else None


def earlier_segments(outputs: Iterable[Path]) -> dict[Path, dict[int, Path]]:
    """Each output's segments, by rising number. A folder that several share is listed once."""
    firsts = {output: segment_path(output, 0) for output in outputs}
    held: dict[Series | None, list[tuple[int, Path]]] = defaultdict(list)
    for folder in filter(Path.is_dir, {first.parent for first in firsts.values()}):
        for found in filter(None, map(_SEGMENT.fullmatch, os.listdir(folder))):  # noqa: PTH208
            held[folder, found[1], found[3]].append((int(found[2]), folder / found[0]))
    return {output: dict(sorted(held[series_of(first)])) for output, first in firsts.items()}
