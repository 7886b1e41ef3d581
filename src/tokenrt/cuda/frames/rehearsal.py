"""Runs the frame kernels on noise, with no network, to time them and compare them with the CPU."""

from contextlib import closing
from functools import partial
from statistics import median

import numpy as np

from tokenrt.bundle.manifest import Manifest
from tokenrt.cuda.frames.operations import FrameOperations, Tint
from tokenrt.cuda.frames.pool import PinnedImage, PinnedPool
from tokenrt.cuda.frames.tables import Shape, resize_plan
from tokenrt.cuda.operations import Download, Operation, Upload, enqueue_all
from tokenrt.cuda.streams import CudaGraph, microseconds, synchronise
from tokenrt.errors import TokenrtError
from tokenrt.paint import Paint
from tokenrt.preprocess import preprocess

SAMPLES, REPLAYS = 3, 2
PAINT = Paint.of([""] * 200)  # so that some classes are hidden


class Rehearsal:
    """Use it only inside the backend's `in_use`."""

    def __init__(
        self, operations: FrameOperations, manifest: Manifest, shape: Shape, stream: int
    ) -> None:
        self._operations, self._manifest, self._stream = operations, manifest, stream
        # The values of `is_tinted` that this model can run with.
        self.uses = (False, True) if manifest.task == "segmentation" else (False,)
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
        enqueue = partial(enqueue_all, self.operations(is_tinted, is_mapped), self._stream)
        try:
            with closing(CudaGraph(enqueue, self._stream)) as graph:
                return median(microseconds(graph, self._stream, REPLAYS) for _ in range(SAMPLES))
        except TokenrtError:  # another thread spoilt the capture
            return median(microseconds(enqueue, self._stream, REPLAYS) for _ in range(SAMPLES))

    def max_difference(self, is_tinted: bool, is_mapped: bool) -> int:
        """The largest difference from the CPU's result, in grey levels."""
        expected = preprocess(self._noise, self._manifest.fit, self._manifest.size)
        resized = np.empty(expected.shape, np.uint8)
        download = Download(resized.ctypes.data, self._image, resized.nbytes)
        enqueue_all([*self.operations(is_tinted, is_mapped), download], self._stream)
        synchronise(self._stream)
        pairs = [(resized, expected)]
        if is_tinted:
            pairs.append((np.asarray(self._picture), PAINT.tinted(self._noise, self._classes)))
        return max(int(np.abs(gpu.astype(np.int16) - cpu).max()) for gpu, cpu in pairs)


def _pinned(shape: Shape) -> PinnedImage:
    """A pinned image with a pool of its own. Both are freed when the image is dropped."""
    image = PinnedPool(2**31).take(shape)
    assert image
    return image
