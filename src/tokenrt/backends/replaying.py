"""What the GPU backends share: pinned buffers, one stream, and a graph for each kind of batch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from tokenrt.backends import CONFIDENCE
from tokenrt.bundle.launch_plan import Port
from tokenrt.cuda.operations import Download, Operation, ReplaceableGraph, Upload, enqueue_all
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context, synchronise
from tokenrt.errors import CLOSED, TokenrtError
from tokenrt.utils.console import say

MOST_GRAPHS = 300  # more than there are batch sizes
MOST_FAILURES = 5  # in a row, after which graphs are given up


class ReplayingBackend(ABC):
    can_capture = True

    def __init__(self, name: str, tensors: Mapping[str, Port], largest_batch: int) -> None:
        self.name, self.ports = name, tensors
        self.outputs: Sequence[str] = [each for each in tensors if each != "images"]
        self._lock = threading.RLock()
        self._failures = 0
        self._resources = Resources()
        self.stream = self._resources.stream()
        self._host = {
            tensor: self._resources.pinned((largest_batch, *port.shape), port.dtype)
            for tensor, port in tensors.items()
        }
        self._device = {
            tensor: self._resources.device_memory(array.nbytes)
            for tensor, array in self._host.items()
        }
        self._graphs: dict[Hashable, ReplaceableGraph] = {}
        self._resources.on_close(partial(_close_all, self._graphs))

    def close(self) -> None:
        """Wait for any run on another thread, and then free everything."""
        with self._lock:
            self._resources.close()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Lock the stream and the buffers for this thread, and make the CUDA context current."""
        with self._lock, cuda_context():
            if self._resources.is_closed:
                raise TokenrtError(CLOSED)
            yield

    def run(
        self, images: np.ndarray, outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        names = outputs or [name for name in self.outputs if name != CONFIDENCE]
        with self.in_use():
            return self.run_between([self.upload_of(images)], len(images), names, [])

    def address(self, tensor: str, image: int) -> int:
        """The device address of one image's slice of a tensor."""
        return self._device[tensor] + image * self._host[tensor].strides[0]

    def upload_of(self, images: np.ndarray, first: int = 0) -> Upload:
        """Copy prepared images to pinned memory at batch index `first`, and return the upload."""
        pinned = self._host["images"][first : first + len(images)]
        pinned[:] = images
        return Upload(self.address("images", first), pinned.ctypes.data, pinned.nbytes)

    def run_between(
        self,
        before: Sequence[Operation],
        batch: int,
        outputs: Sequence[str],
        after: Sequence[Operation],
    ) -> dict[str, np.ndarray]:
        """Run `before`, the network and `after` in one launch and one wait. Needs `in_use`."""
        key = (tuple(map(type, before)), batch, tuple(outputs), tuple(map(type, after)))
        compute = partial(self._compute_and_download, batch, outputs)
        is_replayed = self._replay(key, [*before, *after])
        if not is_replayed:
            enqueue_all(before, self.stream)
            compute()
            enqueue_all(after, self.stream)
        synchronise(self.stream)
        answers = {name: self._host[name][:batch].copy() for name in outputs}
        # The first run is not captured: TensorRT finishes setting up in it.
        if self.can_capture and not is_replayed:
            try:
                self._graphs[key] = ReplaceableGraph(before, compute, after, self.stream)
            except TokenrtError as error:  # another thread may have waited for the whole device
                self._count_failure(error)
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.pop(next(iter(self._graphs))).close()
        return answers

    @abstractmethod
    def _compute(self, batch: int, outputs: Sequence[str]) -> None:
        """Enqueue the network, from `self._device["images"]` to at least `outputs`."""

    def _compute_and_download(self, batch: int, outputs: Sequence[str]) -> None:
        self._compute(batch, outputs)
        for name in outputs:
            pinned = self._host[name][:batch]
            Download(pinned.ctypes.data, self._device[name], pinned.nbytes).enqueue(self.stream)

    def _replay(self, key: Hashable, operations: Sequence[Operation]) -> bool:
        """False if there is no graph that can run these operations."""
        if not (graph := self._graphs.get(key)):
            return False
        try:
            graph.replace(operations)
        except TokenrtError as error:
            self._graphs.pop(key).close()
            self._count_failure(error)
            return False
        graph.launch()
        self._failures = 0
        return True

    def _count_failure(self, error: TokenrtError) -> None:
        self._failures += 1
        if self.can_capture and self._failures >= MOST_FAILURES:
            self.can_capture = False
            say(f"CUDA graphs keep failing, so each kernel is now launched by itself. {error}")


def _close_all(graphs: dict[Hashable, ReplaceableGraph]) -> None:
    while graphs:
        graphs.popitem()[1].close()
