"""Runs a TensorRT engine."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from tokenrt.backends.replaying import ReplayingBackend
from tokenrt.backends.tensorrt.library import Library
from tokenrt.backends.tensorrt.plugin import LoadedPlan, launch_failures
from tokenrt.bundle.launch_plan import Port
from tokenrt.cuda.streams import cuda_context
from tokenrt.errors import TokenrtError

PROFILED_RUNS = 9


class _LoadedEngine:
    """TensorRT frees each of its objects with the last reference to it."""

    def __init__(self, library: Library, content: bytes, plans: Sequence[LoadedPlan]) -> None:
        self.plans, self.runtime = plans, library.trt.Runtime(library.logger)
        engine = self.runtime.deserialize_cuda_engine(content)
        self.engine: Any = library.checked(engine, "load the engine")
        self.contexts: dict[int, Any] = {}  # by batch size

    def close(self) -> None:
        """Drop the contexts, the engine and the runtime in reverse order of creation."""
        self.contexts.clear()
        self.engine = None
        self.runtime = None
        self.plans = ()


class TensorRtBackend(ReplayingBackend):
    def __init__(
        self,
        library: Library,
        content: bytes,
        largest_batch: int,
        name: str,
        plugin_plans: Sequence[LoadedPlan] = (),
    ) -> None:
        self._library, trt = library, library.trt
        self.can_capture = library.backend != "rtx"  # it swaps in new kernels as it runs
        with cuda_context():
            self._loaded = loaded = _LoadedEngine(library, content, plugin_plans)
            engine = loaded.engine
            tensors = {
                tensor: Port(
                    tuple(engine.get_tensor_shape(tensor))[1:],
                    np.dtype(trt.nptype(engine.get_tensor_dtype(tensor))).name,
                )
                for tensor in map(engine.get_tensor_name, range(engine.num_io_tensors))
            }
            super().__init__(name, tensors, largest_batch)
            self.scratch_bytes = engine.device_memory_size_v2
            self._scratch = self._resources.device_memory(self.scratch_bytes)
            self._resources.on_close(loaded.close)

    def layer_names(self) -> list[str]:
        layout, engine = self._library.trt.LayerInformationFormat.ONELINE, self._loaded.engine
        inspector = engine.create_engine_inspector()
        return [inspector.get_layer_information(at, layout) for at in range(engine.num_layers)]

    def layer_microseconds(self, images: np.ndarray) -> dict[str, float]:
        """Each layer's median time. The profiler stays attached, so close the backend after."""
        samples, interface = defaultdict[str, list[float]](list), self._library.trt.IProfiler

        class Profiler(interface):  # type: ignore[misc, valid-type]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                samples[layer_name].append(1000 * ms)

        self.can_capture = False  # a profiled run waits for the GPU, which a capture forbids
        self.run(images)
        self._profiler = self._context(len(images)).profiler = Profiler()
        for _ in range(PROFILED_RUNS):
            self.run(images)
        return {name: median(times) for name, times in samples.items()}

    def _context(self, batch: int) -> Any:
        """One context per batch size, since a CUDA graph captures its state. All share scratch."""
        if batch not in self._loaded.contexts:
            checked, shape = self._library.checked, (batch, *self._host["images"].shape[1:])
            strategy = self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._loaded.engine.create_execution_context(strategy)
            checked(context, "create a context")
            context.set_device_memory(self._scratch, self.scratch_bytes)
            checked(context.set_input_shape("images", shape), f"take {shape}")
            for tensor, memory in self._device.items():
                checked(context.set_tensor_address(tensor, memory), f"bind {tensor}")
            self._loaded.contexts[batch] = context
        return self._loaded.contexts[batch]

    def _compute(self, batch: int, outputs: Sequence[str]) -> None:
        launch_failures.clear()  # drop any that are left from the build
        done = self._context(batch).execute_async_v3(self.stream)
        if launch_failures:
            raise TokenrtError(f"A plugin failed to launch: {launch_failures.pop()}")
        self._library.checked(done, "run the engine")
