"""Replaces a bundle atomically. Only the files that our own records list are replaced."""

import ctypes
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenrt.bundle import MANIFEST, PRECISION
from tokenrt.engine.records import LOCK, PORTABLE, SCRATCH, EngineRecord
from tokenrt.errors import TokenrtError
from tokenrt.utils.files import check_not_inputs, file_digest, locked, write_whole

AT_FDCWD, RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class _Listing:
    """The fields that identify a manifest.json as ours, in any format version."""

    format: int
    calibration_images: list[str]
    files: dict[str, str]


def check_destination(folder: Path, inputs: Iterable[Path]) -> None:
    _recover(folder)
    listed = _bundle_files(folder)
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not listed):
        raise TokenrtError(
            f"{folder} holds other files, and is not a bundle whose {MANIFEST} can be read. "
            "Give another OUT."
        )
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        raise TokenrtError(
            f"{folder} is in use as a mount or as the current folder. Give one below it."
        )
    check_not_inputs(listed, inputs)


def publish(folder: Path, files: Mapping[str, bytes], keep_engines: bool) -> None:
    staging = _beside(folder, "new")
    shutil.rmtree(staging, ignore_errors=True)
    if not folder.exists():
        _stage(folder, staging, files, set())
        staging.rename(folder)
        return
    with locked(folder / LOCK):  # no engine is being built from the old one
        # A precision file that is not ours has been kept as a copy, or taken over.
        ours = {*_bundle_files(folder), folder / PRECISION, folder / SCRATCH}
        stale = _engine_files(folder, PORTABLE if keep_engines else "*.plan")
        _stage(folder, staging, files, ours | stale)
        try:
            if not _exchange(staging, folder):  # network file systems have no atomic exchange
                folder.rename(_beside(folder, "old"))
                staging.rename(folder)
        finally:
            _recover(folder)
            shutil.rmtree(staging, ignore_errors=True)


def _stage(folder: Path, staging: Path, files: Mapping[str, bytes], ours: set[Path]) -> None:
    for name, content in files.items():
        path = folder / name
        if path not in ours and os.path.lexists(path) and path.read_bytes() != content:
            raise TokenrtError(f"{path} is not the bundle's, and would be replaced. Move it.")

    def left_behind(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in ours]

    try:
        if folder.exists():
            shutil.copytree(folder, staging, True, left_behind, _link_or_copy)
        for name, content in files.items():
            write_whole(staging / name, content)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise


def _link_or_copy(source: str, target: str) -> None:
    """Prefer a hard link, which stays the same file even if something is still writing it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _bundle_files(folder: Path) -> set[Path]:
    try:
        listing = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Listing)
    except (OSError, UnicodeDecodeError, msgspec.MsgspecError):
        return set()
    return {folder / name for name in (MANIFEST, *listing.files)}


def _engine_files(folder: Path, pattern: str) -> set[Path]:
    found = set()
    for path in folder.glob(f"{pattern}.json"):
        with suppress(OSError, UnicodeDecodeError, msgspec.MsgspecError):
            record = msgspec.json.decode(path.read_bytes(), type=EngineRecord)
            found.add(path)
            if file_digest(engine := path.with_suffix("")) == record.digest:
                found.add(engine)
    return found


def _exchange(first: Path, second: Path) -> bool:
    paths = (AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second))
    return bool(ctypes.CDLL(None).renameat2(*paths, RENAME_EXCHANGE) == 0)


def _recover(folder: Path) -> None:
    old = _beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _beside(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.tokenrt-{suffix}")
