"""Opens a source's outputs, and keeps what earlier runs left in their places."""

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenrt.utils.console import say_without_stalling
from tokenrt.utils.files import is_claim, is_stream, replacing
from tokenrt.video.frames import Sink, Source
from tokenrt.video.keeper import Keeper, Segments
from tokenrt.video.outlet import Destination
from tokenrt.video.outputs import IMAGE_SUFFIXES, Outputs
from tokenrt.video.publisher import FilePublisher, rtsp_destination
from tokenrt.video.recorder import Recorder
from tokenrt.video.sinks import (
    FRAME_SUFFIXES,
    Appender,
    ImageFile,
    ImageFolder,
    JsonLines,
    MaskStream,
)
from tokenrt.video.style import Paints

SEGMENT_SECONDS = 600  # the default when KEEP is given without SEGMENT


def keeper_of(cap: int | None, outputs: Sequence[Outputs]) -> Keeper:
    frame_suffixes = {
        path: FRAME_SUFFIXES[name] if name in own.folders else ""
        for own in outputs
        for name, path in own.named_paths.items()
        if path in own.segmented
    }
    return Keeper(cap, frame_suffixes)


@dataclass(frozen=True)
class Destinations:
    """The files, folders and server that one source writes to."""

    outputs: Outputs
    source: Source
    paints: Paints
    keeper: Keeper

    def all(self) -> list[Destination]:
        found = [
            Destination(
                str(path),
                partial(self._open, name, path),
                takes_pictures=name == "out",
                is_stream=is_stream(path),
                can_reopen=path in self.outputs.segmented,
            )
            for name, path in self.outputs.named_paths.items()
        ]
        if self.outputs.address:
            found.append(self._server(rtsp_destination(self.outputs.address, self.source.rate)))
        return found

    def keep_earlier_files(self) -> None:
        """Rename earlier outputs, so that a run that was cut short does not replace them."""
        for path in set(self.outputs.paths).difference(self.outputs.segmented):
            _set_aside(path)

    def _server(self, server: Destination) -> Destination:
        if self.source.live:
            return server
        return replace(
            server, open=lambda files: files.enter_context(closing(FilePublisher(server)))
        )

    def _open(self, name: str, path: Path, files: ExitStack) -> Sink:
        if path in self.outputs.segmented:
            seconds = self.outputs.segment or SEGMENT_SECONDS
            segments = Segments(path, seconds, self.keeper, partial(self._sink, name))
            return files.enter_context(closing(segments))
        if name in self.outputs.folders:
            _empty(path)
        elif self.source.live:  # it is written in place, to survive a kill
            _set_aside(path)
        else:  # it appears once it is whole
            path = files.enter_context(replacing(path))
        return self._sink(name, path, files)

    def _sink(self, name: str, path: Path, files: ExitStack) -> Any:
        """`path` is where it is written: the output itself, a segment or a scratch file."""
        output = self.outputs.named_paths[name]
        if name in self.outputs.folders:
            return ImageFolder(
                path, self.paints if name == "masks" else None, bool(self.outputs.keep)
            )
        if name != "out":
            file = files.enter_context(closing(Appender(path, is_shared=is_stream(path))))
            return JsonLines(file) if name == "results" else MaskStream(file)
        if output.suffix.lower() in IMAGE_SUFFIXES:
            return ImageFile(path, output.suffix)
        return files.enter_context(closing(Recorder(path, output.suffix, self.source)))


def _set_aside(path: Path) -> None:
    if path.is_file() and not is_stream(path):
        path = path.resolve() if path.is_symlink() else path
        kept = path.rename(_unused(path.with_stem(f"{path.stem}.{n}") for n in itertools.count(1)))
        say_without_stalling(f"The earlier {path} is kept as {kept}.")


def _empty(folder: Path) -> None:
    """Move an earlier run's files aside. The folder stays, since it may be a mount point."""
    if held := [each for each in folder.iterdir() if not is_claim(each)]:
        folder = folder.resolve()
        kept = _unused(folder.with_name(f"{folder.name}.{n}") for n in itertools.count(1))
        kept.mkdir(folder.stat().st_mode)
        for each in held:
            shutil.move(each, kept)
        say_without_stalling(f"The earlier {folder} is kept as {kept}.")


def _unused(names: Iterable[Path]) -> Path:
    return next(name for name in names if not os.path.lexists(name))
