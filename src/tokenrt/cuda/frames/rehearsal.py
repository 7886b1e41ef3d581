"""The frame kernels on noise, without the network: to be timed, and compared with the CPU."""

from contextlib import closing
from statistics import median

import numpy as np

from tokenrt.bundle.manifest import Manifest
from tokenrt.cuda.frames.operations import FrameOperations, Tint
from tokenrt.cuda.frames.pool import PinnedImage, PinnedPool
from tokenrt.cuda.frames.tables import Shape, resize_plan
from tokenrt.cuda.operations import Download, Operation, Upload
from tokenrt.cuda.streams import CudaGraph, microseconds, synchronise
from tokenrt.errors import TokenrtError
from tokenrt.paint import Paint
from tokenrt.preprocess import preprocess

SAMPLES, REPLAYS = 3, 2
PAINT = Paint.of([""] * 200)  # so that some classes are hidden


class Rehearsal:
    """The backend must be in use by this thread."""

    def __init__(
        self, operations: FrameOperations, manifest: Manifest, shape: Shape, stream: int
    ) -> None:
        self._operations, self._manifest, self._stream = operations, manifest, stream
        self.uses = (False, True) if manifest.task == "segmentation" else (False,)  # with a tint?
        random = np.random.default_rng(0)
        self._noise = random.integers(0, 256, shape, np.uint8)
        self._classes = random.integers(0, 256, manifest.size, np.uint8)
        box, self._passes = resize_plan(shape, manifest.fit, manifest.size)
        self._frame = _pinned(self._noise[box].shape)
        self._picture = _pinned((*shape[:2], 3)) if True in self.uses else None
        np.copyto(np.asarray(self._frame), self._noise[box])
        self._image = operations.memory("rehearsed image", 0, 3 * self._classes.size)
        self._mask = operations.memory("rehearsed mask", 0, self._classes.size)
        Upload(self._mask, self._classes.ctypes.data, self._classes.size).enqueue(stream)

    def operations(self, is_tinted: bool, is_mapped: bool) -> list[Operation]:
        found = self._operations.resizing(self._frame, self._passes, 0, self._image, is_mapped)
        if is_tinted and self._picture:
            tint = Tint(PAINT, self._mask, self._manifest.size, 1)
            found += self._operations.tinting(self._frame, self._picture, tint, 0, is_mapped)
        return found

    def microseconds(self, is_tinted: bool, is_mapped: bool) -> float:
        operations = self.operations(is_tinted, is_mapped)

        def enqueue() -> None:
            for operation in operations:
                operation.enqueue(self._stream)

        try:
            with closing(CudaGraph(enqueue, self._stream)) as graph:
                return median(microseconds(graph, self._stream, REPLAYS) for _ in range(SAMPLES))
        except TokenrtError:  # another thread spoilt the capture
            return median(microseconds(enqueue, self._stream, REPLAYS) for _ in range(SAMPLES))

    def levels_off(self, is_tinted: bool, is_mapped: bool) -> int:
        """The most that any byte differs from the CPU's."""
        expected = preprocess(self._noise, self._manifest.fit, self._manifest.size)
        made = np.empty(expected.shape, np.uint8)
        download = Download(made.ctypes.data, self._image, made.nbytes)
        for operation in (*self.operations(is_tinted, is_mapped), download):
            operation.enqueue(self._stream)
        synchronise(self._stream)
        pairs = [(made, expected)]
        if is_tinted:
            pairs.append((np.asarray(self._picture), PAINT.tinted(self._noise, self._classes)))
        return max(int(np.abs(ours.astype(np.int16) - cpus).max()) for ours, cpus in pairs)


def _pinned(shape: Shape) -> PinnedImage:
    """It is freed when it is dropped, with its pool."""
    image = PinnedPool(2**31).take(shape)
    assert image
    return image
