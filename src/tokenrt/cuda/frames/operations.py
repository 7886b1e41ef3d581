"""The copies and launches that resize a frame before the network, and tint it afterwards."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from tokenrt.cuda.frames.pool import PinnedImage, room_for
from tokenrt.cuda.frames.tables import Pass, paint_table, tint_pass
from tokenrt.cuda.launcher import Launcher
from tokenrt.cuda.operations import Download, KernelLaunch, Operation, Upload
from tokenrt.cuda.resources import Resources
from tokenrt.paint import Paint

MOST_TABLES = 1024  # more than the largest batch of different frames needs


class Tint(NamedTuple):
    """How to tint a frame, with the device addresses of its mask and confidence map."""

    paint: Paint
    mask: int
    mask_size: tuple[int, int]
    class_bytes: int
    confidence: int = 0  # an FP16 map; pixels whose confidence is under `least` are not tinted
    least: float = 0


def resize_launches(
    launcher: Launcher,
    kernel: str,
    passes: list[Pass],
    source: int,
    out: int,
    place_table: Callable[[bytes], int],
    place_scratch: Callable[[int], int],
) -> Iterator[KernelLaunch]:
    """The last two give the device address of a table, and of a buffer of so many bytes."""
    for each in passes:
        target = out if each is passes[-1] else place_scratch(each.output_bytes)
        yield launcher.launch_of(kernel, each.grid, (source, place_table(each.table), target))
        source = target


class _DeviceMemory(NamedTuple):
    resources: Resources
    address: int
    size: int


class FrameOperations:
    """Use it only inside the backend's `in_use`. `at` is a frame's index in its batch.

    With `is_mapped`, the kernels read and write pinned host memory directly. Otherwise frames and
    pictures are copied through device buffers, of which each batch index has its own.
    """

    def __init__(self, launcher: Launcher, kernels: Mapping[str, str], stream: int) -> None:
        self._launcher, self._kernels, self._stream = launcher, kernels, stream
        self._memories: dict[tuple[str, int], _DeviceMemory] = {}
        self._tables: OrderedDict[bytes, _DeviceMemory] = OrderedDict()

    def close(self) -> None:
        self._launcher.close()
        self._memories.clear()
        self._tables.clear()

    def resizing(
        self, frame: PinnedImage, passes: list[Pass], at: int, out: int, is_mapped: bool
    ) -> list[Operation]:
        source = self._address_of(frame, "frame", at, is_mapped)
        operations: list[Operation] = []
        if not is_mapped:
            operations.append(Upload(source, frame.host, frame.nbytes))
        kernel, scratch = self._kernels["resize"], partial(self.memory, "between", at)
        operations += resize_launches(
            self._launcher, kernel, passes, source, out, self._table, scratch
        )
        return operations

    def tinting(
        self, frame: PinnedImage, picture: PinnedImage, tint: Tint, at: int, is_mapped: bool
    ) -> list[Operation]:
        """These must follow the operations of `resizing`, which upload the frame."""
        tinting = tint_pass(frame.shape, tint.mask_size, tint.class_bytes)
        paint = self._table(paint_table(tint.paint, tint.least))
        source = self._address_of(frame, "frame", at, is_mapped)
        target = self._address_of(picture, "picture", at, is_mapped)
        arguments = (source, self._table(tinting.table), tint.mask, tint.confidence, paint, target)
        launch = self._launcher.launch_of(self._kernels["tint"], tinting.grid, arguments)
        return [launch] if is_mapped else [launch, Download(picture.host, target, picture.nbytes)]

    def memory(self, role: str, at: int, size: int) -> int:
        """The address of a device buffer for this role and batch index, which grows as needed."""
        capacity = room_for(size)
        buffer = self._memories.get((role, at))
        if buffer is None or buffer.size < capacity:
            resources = Resources()
            buffer = _DeviceMemory(resources, resources.device_memory(capacity), capacity)
            self._memories[role, at] = buffer
        return buffer.address

    def _address_of(self, image: PinnedImage, role: str, at: int, is_mapped: bool) -> int:
        return image.mapped if is_mapped else self.memory(role, at, image.nbytes)

    def _table(self, table: bytes) -> int:
        """The table's device address. Tables are uploaded once, and kept in an LRU cache."""
        if table not in self._tables:
            resources = Resources()
            address = resources.upload(table, self._stream)
            self._tables[table] = _DeviceMemory(resources, address, len(table))
            if len(self._tables) > MOST_TABLES:
                self._tables.popitem(last=False)
        self._tables.move_to_end(table)
        return self._tables[table].address
