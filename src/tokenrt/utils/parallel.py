"""Work spread over the cores, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")


def cores() -> int:
    return min(len(os.sched_getaffinity(0)), 16)


def in_parallel(function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """As `Executor.map`, which would read all of `items` first."""
    with ThreadPoolExecutor(cores()) as pool:
        pending: deque[Future[Output]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * cores():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
