"""Copies and kernel launches as values, which can be enqueued or can update a graph's node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenrt.bundle.launch_plan import Cubin
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.streams import CudaGraph, last_captured_node

SCRATCH_PARAMETERS = 2  # Triton appends two pointers, which our kernels never use


@dataclass(frozen=True)
class Upload:
    device: int
    host: int
    size: int

    def enqueue(self, stream: int) -> None:
        call(driver().cuMemcpyHtoDAsync, self.device, self.host, self.size, stream)

    def replace(self, graph: CudaGraph, node: Any) -> None:
        copy, kinds = driver().CUDA_MEMCPY3D(), driver().CUmemorytype
        copy.srcMemoryType, copy.srcHost = kinds.CU_MEMORYTYPE_HOST, self.host
        copy.dstMemoryType, copy.dstDevice = kinds.CU_MEMORYTYPE_DEVICE, self.device
        _replace_copy(graph, node, copy, self.size)


@dataclass(frozen=True)
class Download:
    host: int
    device: int
    size: int

    def enqueue(self, stream: int) -> None:
        call(driver().cuMemcpyDtoHAsync, self.host, self.device, self.size, stream)

    def replace(self, graph: CudaGraph, node: Any) -> None:
        copy, kinds = driver().CUDA_MEMCPY3D(), driver().CUmemorytype
        copy.srcMemoryType, copy.srcDevice = kinds.CU_MEMORYTYPE_DEVICE, self.device
        copy.dstMemoryType, copy.dstHost = kinds.CU_MEMORYTYPE_HOST, self.host
        _replace_copy(graph, node, copy, self.size)


def _replace_copy(graph: CudaGraph, node: Any, copy: Any, size: int) -> None:
    cuda = driver()
    copy.WidthInBytes, copy.Height, copy.Depth = size, 1, 1
    context = call(cuda.cuCtxGetCurrent)
    call(cuda.cuGraphExecMemcpyNodeSetParams, graph.executable, node, copy, context)


@dataclass(frozen=True)
class KernelLaunch:
    function: int
    cubin: Cubin
    grid: tuple[int, int, int]
    arguments: tuple[int, ...]
    overlaps: bool = False  # may start before the previous launch has ended

    @property
    def values(self) -> tuple[int, ...]:
        """One for each of the compiled kernel's parameters."""
        return self.arguments + (0,) * SCRATCH_PARAMETERS

    def enqueue(self, stream: int) -> None:
        cuda, parameters = driver(), self._parameters()
        config = self._with_dimensions(cuda.CUlaunchConfig())
        config.hStream = cuda.CUstream(stream)
        if self.overlaps:
            attribute, names = cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        call(cuda.cuLaunchKernelEx, config, self.function, parameters.ctypes.data, 0)

    def replace(self, graph: CudaGraph, node: Any) -> None:
        cuda, parameters = driver(), self._parameters()
        launch = self._with_dimensions(cuda.CUDA_KERNEL_NODE_PARAMS())
        launch.func, launch.kernelParams = self.function, parameters.ctypes.data
        call(cuda.cuGraphExecKernelNodeSetParams, graph.executable, node, launch)

    def _with_dimensions(self, launch: Any) -> Any:
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = self.grid
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self.cubin.threads, 1, 1
        launch.sharedMemBytes = self.cubin.shared_bytes
        return launch

    def _parameters(self) -> np.ndarray:
        """The array of pointers that the driver takes, followed by the values that they point to.

        For a 32-bit parameter the driver reads the value's first four bytes, the low ones.
        """
        values = self.values
        block = np.empty(2 * len(values), np.uint64)
        first = block.ctypes.data + 8 * len(values)
        block[:] = (*range(first, first + 8 * len(values), 8), *values)
        return block


Operation = Upload | Download | KernelLaunch


def enqueue_all(operations: Sequence[Operation], stream: int) -> None:
    for operation in operations:
        operation.enqueue(stream)


class ReplaceableGraph:
    """A CUDA graph of `before`, `compute` and `after`, whose operations can be updated in place.

    Each must keep its type. So one graph serves frames of any size, at any address.
    """

    def __init__(
        self,
        before: Sequence[Operation],
        compute: Callable[[], object],
        after: Sequence[Operation],
        stream: int,
    ) -> None:
        self._operations, self._nodes = [*before, *after], list[Any]()

        def record(operations: Sequence[Operation]) -> None:
            for operation in operations:
                operation.enqueue(stream)
                self._nodes.append(last_captured_node(stream))

        def enqueue() -> None:
            record(before)
            compute()
            record(after)

        self.launch = CudaGraph(enqueue, stream)

    def replace(self, operations: Sequence[Operation]) -> None:
        for at, (operation, node) in enumerate(zip(operations, self._nodes, strict=True)):
            if operation != self._operations[at]:
                operation.replace(self.launch, node)
                self._operations[at] = operation

    def close(self) -> None:
        self.launch.close()
