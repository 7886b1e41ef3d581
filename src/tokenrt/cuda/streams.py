"""The CUDA context, and work that is captured once and replayed as a CUDA graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from tokenrt.cuda.gpu import call, driver
from tokenrt.errors import TokenrtError
from tokenrt.utils.extras import require


class _Capturing(threading.local):
    postponed: list[Callable[[], None]] | None = None  # None while this thread captures nothing


_capturing = _Capturing()


@cache
def _primary_context() -> tuple[Any, Any]:
    pycuda = require("pycuda.driver", "Install tokenrt's `gpu` or `jetson` extra.")
    pycuda.init()
    return pycuda, pycuda.Device(0).retain_primary_context()


@contextmanager
def cuda_context() -> Iterator[Any]:
    """Make the primary context current on this thread. Yields pycuda's driver module."""
    pycuda, context = _primary_context()
    context.push()
    try:
        yield pycuda
    except pycuda.Error as error:
        raise TokenrtError(f"CUDA failed: {error}") from error
    finally:
        pycuda.Context.pop()


def outside_capture(action: Callable[[], None]) -> None:
    """Run `action` now, or after this thread's capture: a finalizer can fire during one."""
    if _capturing.postponed is None:
        action()
    else:
        _capturing.postponed.append(action)


class CudaGraph:
    """Captures what `enqueue` puts on the stream. Calling the object launches the graph."""

    def __init__(self, enqueue: Callable[[], object], stream: int) -> None:
        cuda, self.stream = driver(), stream
        with ExitStack() as undo:
            # The captured graph is kept, since its nodes are the handles for later updates.
            captured = _capture(enqueue, stream)
            undo.callback(cuda.cuGraphDestroy, captured)
            self.executable = call(cuda.cuGraphInstantiate, captured, 0)
            undo.callback(cuda.cuGraphExecDestroy, self.executable)
            self.close = undo.pop_all().close

    def __call__(self) -> None:
        call(driver().cuGraphLaunch, self.executable, self.stream)


def _capture(enqueue: Callable[[], object], stream: int) -> Any:
    cuda = driver()
    postponed: list[Callable[[], None]] = []
    _capturing.postponed = postponed
    try:
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(cuda.cuStreamBeginCapture, stream, mode)
        try:
            enqueue()
        except BaseException:
            status, part = cuda.cuStreamEndCapture(stream)  # its own error would hide the cause
            if not int(status):
                cuda.cuGraphDestroy(part)
            raise
        return call(cuda.cuStreamEndCapture, stream)
    finally:
        _capturing.postponed = None
        for action in postponed:
            action()


def last_captured_node(stream: int) -> Any:
    if not (nodes := call(driver().cuStreamGetCaptureInfo, stream, result=3)):
        raise TokenrtError("The capture of a CUDA graph was spoilt.")
    return nodes[0]


def synchronise(stream: int) -> None:
    call(driver().cuStreamSynchronize, stream)


def microseconds(replay: Callable[[], object], stream: int, replays: int = 1) -> float:
    """The mean time of `replays` replays, queued back to back and timed with CUDA events."""
    cuda = driver()
    with ExitStack() as events:
        start, end = (call(cuda.cuEventCreate, 0) for _ in range(2))
        for event in (start, end):
            events.callback(cuda.cuEventDestroy, event)
        call(cuda.cuEventRecord, start, stream)
        for _ in range(replays):
            replay()
        call(cuda.cuEventRecord, end, stream)
        call(cuda.cuEventSynchronize, end)
        return float(1000 * call(cuda.cuEventElapsedTime, start, end) / replays)
