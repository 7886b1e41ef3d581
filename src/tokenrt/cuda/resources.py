"""What one owner holds on the GPU, all of which is freed together."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.streams import cuda_context, outside_capture, synchronise
from tokenrt.errors import TokenrtError


class Resources:
    """GPU resources, freed by `close` or by garbage collection on any thread.

    pycuda can free an object only while its context is current. So pycuda's objects stay in this
    class, and callers get plain addresses and handles.
    """

    def __init__(self) -> None:
        self._releases: list[Callable[[], object]] = []
        self._finalizer = weakref.finalize(self, outside_capture, partial(_free, self._releases))
        self._finalizer.atexit = False  # another thread may still be using them

    def close(self) -> None:
        self._finalizer()

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def on_close(self, release: Callable[[], object]) -> None:
        """Callbacks run in reverse order. One that refers to the owner would keep it alive."""
        self._releases.append(release)

    def stream(self) -> int:
        """A non-blocking stream, so other threads may use the default stream during a capture."""
        with cuda_context() as pycuda:
            held = [pycuda.Stream(int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING))]
        self.on_close(held.clear)  # pycuda destroys a stream with its last reference
        return int(held[0].handle)

    def device_memory(self, size: int) -> int:
        with cuda_context() as pycuda:
            memory = pycuda.mem_alloc(max(1, size))
        self.on_close(memory.free)
        return int(memory)

    def pinned(self, shape: tuple[int, ...], dtype: str = "uint8") -> np.ndarray:
        """A pinned array that the GPU can also map. It must not be used after `close`."""
        with cuda_context() as pycuda:
            flags = pycuda.host_alloc_flags.DEVICEMAP
            array = pycuda.pagelocked_empty(shape, np.dtype(dtype), mem_flags=flags)
        self.on_close(array.base.free)
        return np.asarray(array)

    def upload(self, content: bytes | np.ndarray, stream: int) -> int:
        """Waits only for `stream`, since a device-wide wait spoils other threads' captures."""
        array = np.frombuffer(content, np.uint8)
        address = self.device_memory(array.nbytes)
        if array.nbytes:
            with cuda_context():
                call(driver().cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, stream)
                synchronise(stream)
        return address


def _free(releases: list[Callable[[], object]]) -> None:
    while releases:
        release = releases.pop()
        # After a fault on the GPU every call fails, which would hide the original error.
        with suppress(TokenrtError), cuda_context():
            release()
