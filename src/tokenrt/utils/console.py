"""Messages and progress, on standard error so that results can be piped."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

# Labels and file names are users' text: never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def say_without_stalling(message: str) -> None:
    """For a camera's threads, which must go on even if nobody reads standard error."""
    thread = Thread(target=say, args=(message,), daemon=True)
    thread.start()
    thread.join(0.2)


def progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    return track(
        items, title, total=total, console=console, transient=True, disable=not console.is_terminal
    )


@contextmanager
def stage(title: str) -> Iterator[None]:
    say(f"{title} ...")
    start = time.perf_counter()
    yield
    console.print(f"  done in {time.perf_counter() - start:.1f} s", style="dim")


def counted(count: int, noun: str) -> str:
    """`1 image`, `3,925 images`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
