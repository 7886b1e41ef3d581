"""ONNX Runtime, on any CPU."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tokenrt.backends.cpu.graph import lower_for_cpu
from tokenrt.bundle import GRAPH, Bundle
from tokenrt.bundle.fused import OPSET
from tokenrt.errors import CLOSED, TokenrtError
from tokenrt.utils.parallel import cores


def open_session(
    model: onnx.ModelProto, optimise: bool = True, threads: int | None = None
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = threads or cores()
    # Spinning between runs would take cores from decoding and drawing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


@cache
def products_saturate() -> bool:
    """Whether this CPU adds pairs of u8 x s8 products in 16 bits, as x86 without VNNI does."""
    weights = helper.make_tensor("w", TensorProto.INT8, (64, 64), [127] * 4096)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "saturation",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, (8, 64))],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [weights],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", OPSET)])
    (sums,) = open_session(model).run(None, {"x": np.full((8, 64), 255, np.uint8)})
    return bool(sums[0, 0] != 64 * 255 * 127)


class CpuBackend:
    def __init__(self, model: onnx.ModelProto, exact_fp16: bool = False) -> None:
        """Consumes `model`. With `exact_fp16`, FP16 tensors round and overflow as on a GPU.

        That mode is for measuring many images, so each run takes one core: see `in_parallel`.
        """
        self.name = f"ONNX Runtime {onnxruntime.__version__} on the CPU"
        lower_for_cpu(model, exact_fp16, products_saturate())
        self._session = open_session(model, threads=1 if exact_fp16 else None)
        self.outputs: Sequence[str] = [output.name for output in self._session.get_outputs()]

    @classmethod
    def from_bundle(cls, bundle: Bundle, exact_fp16: bool = False) -> "CpuBackend":
        return cls(onnx.load_from_string(bundle.read(GRAPH)), exact_fp16)

    def run(
        self, images: np.ndarray, outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        return self.run_on({"images": images}, outputs)

    def run_on(
        self, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        names = list(outputs or self.outputs)
        if not (session := self._session):
            raise TokenrtError(CLOSED)
        return dict(zip(names, session.run(names, inputs), strict=True))

    def close(self) -> None:
        self._session = None
