"""Pinned images, which go back to their pool when the last array that views them is dropped."""

import threading
import weakref
from collections import deque

from tokenrt.cuda.frames.tables import Shape, pitch_of
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context

SLACK = 64  # bytes past an image's end that a kernel may read, with a filter weight of zero


def room_for(size: int) -> int:
    """Round up to one of four sizes per power of two, so that similar images can share buffers."""
    step = 1 << max(8, size.bit_length() - 3)
    return -(-(size + SLACK) // step) * step


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self._resources = size, Resources()  # freed with the block
        pinned = self._resources.pinned((size,))
        self.host = pinned.ctypes.data
        with cuda_context():
            self.mapped = int(pinned.base.get_device_pointer())  # type: ignore[union-attr]


class PinnedImage:
    """An image in pinned memory. `np.asarray` gives a view, which keeps the memory reserved."""

    def __init__(self, block: _Block, shape: Shape, idle: deque[_Block]) -> None:
        self._block, self._idle, self.shape = block, weakref.ref(idle), shape
        self.host, self.mapped = block.host, block.mapped  # the CPU's address, and the GPU's
        pitch = pitch_of(*shape[1:])
        self.nbytes = shape[0] * pitch
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": "|u1",
            "data": (block.host, False),
            "strides": (pitch, shape[2], 1),
        }

    def __del__(self) -> None:
        if (idle := self._idle()) is not None:  # or else the pool has closed
            idle.append(self._block)  # without the lock, which this thread may already hold


class PinnedPool:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes, self._lock = most_bytes, 0, threading.Lock()
        self._idle: deque[_Block] = deque()

    def take(self, shape: Shape) -> PinnedImage | None:
        """None if the images in use leave no room for it."""
        size = room_for(shape[0] * pitch_of(*shape[1:]))
        with self._lock:
            for _ in range(len(self._idle)):
                # The one used last is the likeliest to be in the CPU's cache.
                if (block := self._idle.pop()).size >= size:
                    return PinnedImage(block, shape, self._idle)
                self._idle.appendleft(block)
            while self._idle and self._bytes + size > self._most_bytes:
                self._bytes -= self._idle.popleft().size
            if self._bytes + size > self._most_bytes:
                return None
            image = PinnedImage(_Block(size), shape, self._idle)
            self._bytes += size
            return image

    def close(self) -> None:
        """An image that is still in use is freed when it is dropped."""
        with self._lock:
            self._most_bytes, self._idle = 0, deque()
