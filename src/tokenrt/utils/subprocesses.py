"""Calls a function in a process of its own, so that a crash does not end the caller.

multiprocessing would run the user's main script again, and a fork would inherit a CUDA context.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tokenrt.errors import VERBOSE, TokenrtError
from tokenrt.utils.console import say

Returned = TypeVar("Returned")

SCRATCH = "TOKENRT_CHILD_FOLDER"
TIME_LIMIT = 2 * 3600
POLL_SECONDS = 0.1


class ChildError(TokenrtError):
    def __init__(self, message: str, last_mark: Any = None) -> None:
        super().__init__(message)
        self.last_mark = last_mark


def mark(value: object, seconds: float = 0) -> None:
    """In a child: record what it is about to try. If it fails, `ChildError.last_mark` has this.

    With `seconds`, the child is killed unless it marks again within that time. SIGALRM does that,
    since a hung call into a driver never returns to Python.
    """
    if folder := os.environ.get(SCRATCH):
        Path(folder, "mark").write_bytes(pickle.dumps(value))
        signal.setitimer(signal.ITIMER_REAL, seconds)


def tell(message: str) -> None:
    """In a child: send a line for the parent to print at once."""
    if folder := os.environ.get(SCRATCH):
        with Path(folder, "told").open("a") as file:
            print(message, file=file)


def in_child(
    call: Callable[[], Returned],
    seconds: float = TIME_LIMIT,
    environment: Mapping[str, str] | None = None,
) -> Returned:
    """`call` is a module's function, or a `partial` of one. Its paths must be absolute."""
    paths = [Path(each).resolve() for each in os.environ.get("PYTHONPATH", "").split(":") if each]
    with tempfile.TemporaryDirectory(prefix="tokenrt-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps(call))
        settings = {SCRATCH: name, "PYTHONPATH": ":".join(map(str, paths)), **(environment or {})}
        with (folder / "errors").open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.DEVNULL,
                stderr=None if os.environ.get(VERBOSE) else errors,
                cwd=folder,  # so that no file of the user shadows a module
                env=os.environ | settings,
            )
        atexit.register(process.kill)  # a daemon thread never reaches its `finally`
        try:
            status = _wait(process, folder / "told", seconds)
        finally:
            atexit.unregister(process.kill)
            process.kill()
            process.wait()
        if (folder / "result").exists():  # a crash while exiting does not undo it
            return _load(folder / "result")
        problem = _load(folder / "error") or _how_it_ended(status, folder / "errors", seconds)
        raise ChildError(problem, _load(folder / "mark"))


def _wait(process: subprocess.Popen[bytes], told: Path, seconds: float) -> int | None:
    """Print the child's lines until it exits. Returns its status, or None on a timeout."""
    deadline, status = time.monotonic() + seconds, None
    with told.open("a+") as lines:
        lines.seek(0)
        while status is None and time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(POLL_SECONDS)
            for line in lines.readlines():
                say(line.rstrip("\n"))
    return status


def _how_it_ended(status: int | None, errors: Path, seconds: float) -> str:
    if status is None:
        return f"it did not finish in {seconds:.0f} s"
    if status == -signal.SIGALRM:
        return "it hung"
    last_line = (errors.read_text(errors="replace").strip().splitlines() or ["no message"])[-1]
    return f"its process ended with status {status}: {last_line}"


def _load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _main() -> None:
    folder = Path(os.environ[SCRATCH])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the parent may have ignored it
    try:
        name, outcome = "result", _load(folder / "call")()
    except (TokenrtError, OSError) as error:
        name, outcome = "error", str(error)
    (folder / "partial").write_bytes(pickle.dumps(outcome))
    (folder / "partial").rename(folder / name)


if __name__ == "__main__":
    _main()
