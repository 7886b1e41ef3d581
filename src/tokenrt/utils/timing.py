"""Latencies, kept in constant memory."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from math import log

STEP = 1.01  # the ratio between histogram bins, so percentiles are right to 1%


class Latencies:
    def __init__(self) -> None:
        self._bins: Counter[int] = Counter()
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self._bins[round(log(max(seconds, 1e-9), STEP))] += 1
        self.total_seconds += seconds

    def counts_up_to(self, bounds: Iterable[float]) -> list[int]:
        bins = list(self._bins.items())  # a copy, since another thread may be adding
        return [sum(count for level, count in bins if STEP**level <= each) for each in bounds]

    def percentile_ms(self, percent: float) -> float:
        left = self._bins.total() * percent / 100
        for level, count in sorted(self._bins.items()):
            left -= count
            if left <= 0:
                return 1000 * STEP**level
        return float("nan")


def measure(*actions: Callable[[], object], seconds: float = 1.0) -> list[Latencies]:
    """Time the actions in turns, so that background load affects them equally."""
    start = time.perf_counter()
    for action in actions:
        action()
    is_slow = time.perf_counter() - start > 5 * seconds * len(actions)  # as the interpreter is
    for action in actions * (0 if is_slow else 2):
        action()
    results = [Latencies() for _ in actions]
    for _ in range(1 if is_slow else 5):
        for action, result in zip(actions, results, strict=True):
            end = time.perf_counter() + seconds / 5
            while (start := time.perf_counter()) < end:
                action()
                result.add(time.perf_counter() - start)
    return results
