"""Content hashes, file locks, atomic writes, and the check that no output replaces an input."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tokenrt.errors import TokenrtError


def digest(*parts: object) -> str:
    """A short hash of bytes, and of anything that JSON can write."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part if isinstance(part, bytes) else json.dumps(part, default=str).encode())
    return sha.hexdigest()[:20]


def file_digest(path: Path) -> str:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            sha.update(block)
    return sha.hexdigest()[:20]


def sync(path: Path) -> None:
    """Wait until what has been written would survive a power cut."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def is_stream(path: Path) -> bool:
    """A pipe, a device, or a link such as /dev/stdout to something that is open already."""
    if path.exists() and not path.is_file():
        return not path.is_dir()
    return _descriptor_link(path) is not None


def open_to_append(path: Path) -> BinaryIO:
    """Open a file to append. A link such as /dev/stdout gives a duplicate of our descriptor.

    A socket cannot be reopened, and a reopened file has its own offset, so lines would be lost.
    """
    link = _descriptor_link(path)
    if link and link.is_relative_to(f"/proc/{os.getpid()}"):
        return os.fdopen(os.dup(int(link.name)), "wb")
    return path.open("ab")


def _descriptor_link(path: Path) -> Path | None:
    """The entry of /proc/PID/fd that the path leads through, if any."""
    while path.is_symlink() and path.exists():
        folder = path.parent.resolve()
        if re.fullmatch(r"/proc/\d+(/task/\d+)?/fd", str(folder)):
            return folder / path.name
        path = path.parent / path.readlink()
    return None


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """An output folder may not hold an input either."""
    existing = [each for each in outputs if each.is_file() or each.is_dir()]
    if not existing:
        return
    read = {_identity(place) for place in with_their_folders(inputs)}
    for output in existing:
        if _identity(output) in read:
            raise TokenrtError(f"{output} is the input, or holds it. Give another output.")


def with_their_folders(paths: Iterable[Path]) -> set[Path]:
    """The paths that exist, with links resolved, and every folder above them."""
    resolved = {path.resolve() for path in paths if path.exists()}
    parents = {path.parent for path in resolved}
    return resolved | parents | {above for parent in parents for above in parent.parents}


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Reserve an output that takes long to write. A second run that claims it is refused."""
    if is_stream(path):
        yield
        return
    try:
        with locked(_scratch(path.resolve(), "claim", ".lock"), wait=False):
            yield
    except _HeldError:
        raise TokenrtError(f"Another run is writing {path}. Wait, or give another.") from None


def is_claim(path: Path) -> bool:
    return path.match(".claim-*.lock")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block finishes.

    A link's target is replaced, and the link stays. A stream is yielded itself.
    """
    if is_stream(path):
        yield path
        return
    path = path.resolve()
    # The scratch name is fixed, so that the next run removes what a killed run left.
    scratch = _scratch(path, "partial", path.suffix)
    with locked(_scratch(path, "writing", ".lock")):
        try:
            scratch.unlink(missing_ok=True)
            if path.is_file():  # a private file stays private
                scratch.touch()
                shutil.copymode(path, scratch)
                scratch.chmod(scratch.stat().st_mode | 0o200)
            yield scratch
            sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | str) -> None:
    try:
        with replacing(path) as scratch, open_to_append(scratch) as file:
            file.write(content.encode() if isinstance(content, str) else content)
    except OSError as error:  # report the output's path, not the scratch file's
        raise OSError(error.errno, error.strerror, str(path)) from error


class _HeldError(Exception):
    pass


def _scratch(path: Path, role: str, suffix: str) -> Path:
    return path.with_name(f".{role}-{digest(path.name)[:8]}{suffix}")


@contextmanager
def locked(lock: Path, wait: bool = True) -> Iterator[None]:
    """A lock between processes or threads. The lock file is removed, to leave no clutter."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise _HeldError from None
            if not os.fstat(file.fileno()).st_nlink:  # its last holder removed it meanwhile
                continue
            try:
                yield
            finally:
                with suppress(FileNotFoundError):
                    lock.unlink()
            return


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TokenrtError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
