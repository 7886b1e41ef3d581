"""Runs a TensorRT engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenrt.backends.replaying import ReplayingBackend
from tokenrt.errors import TokenrtError
from tokenrt.kernels.plan import Port
from tokenrt.streams import cuda_context
from tokenrt.trt.library import Library
from tokenrt.trt.plugin import launch_failures


class TensorRtBackend(ReplayingBackend):
    def __init__(self, library: Library, content: bytes, largest_batch: int, name: str) -> None:
        self._library, trt, checked = library, library.trt, library.checked
        self.can_capture = library.backend != "rtx"  # it swaps in new kernels as it runs
        self._contexts: dict[int, Any] = {}
        with cuda_context() as pycuda:
            self._runtime = trt.Runtime(library.logger)
            engine = checked(self._runtime.deserialize_cuda_engine(content), "load the engine")
            self._engine = engine
            self._scratch_bytes = engine.device_memory_size_v2
            self._scratch = pycuda.mem_alloc(max(1, self._scratch_bytes))
            tensors = {
                tensor: Port(
                    tuple(engine.get_tensor_shape(tensor))[1:],
                    np.dtype(trt.nptype(engine.get_tensor_dtype(tensor))).name,
                )
                for tensor in map(engine.get_tensor_name, range(engine.num_io_tensors))
            }
            super().__init__(name, tensors, largest_batch)

    def layer_names(self) -> list[str]:
        layout = self._library.trt.LayerInformationFormat.ONELINE
        inspector = self._engine.create_engine_inspector()
        return [
            inspector.get_layer_information(at, layout) for at in range(self._engine.num_layers)
        ]

    def _context(self, batch: int) -> Any:
        """A graph holds its context's state, so each batch size has its own. They share memory."""
        if batch not in self._contexts:
            checked, shape = self._library.checked, (batch, *self._host["images"].shape[1:])
            strategy = self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = checked(self._engine.create_execution_context(strategy), "create a context")
            context.set_device_memory(int(self._scratch), self._scratch_bytes)
            checked(context.set_input_shape("images", shape), f"take {shape}")
            for tensor, memory in self._device.items():
                checked(context.set_tensor_address(tensor, int(memory)), f"bind {tensor}")
            self._contexts[batch] = context
        return self._contexts[batch]

    def _compute(self, batch: int, outputs: Sequence[str], stream: int) -> None:
        launch_failures.clear()  # those from the build
        done = self._context(batch).execute_async_v3(stream)
        if launch_failures:
            raise TokenrtError(f"A plugin failed to launch: {launch_failures.pop()}")
        self._library.checked(done, "run the engine")
