"""A bundle as a model of Triton Inference Server's Python backend. `package` copies this file."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server


class TritonPythonModel:
    def initialize(self, settings: dict[str, str]) -> None:
        if settings["model_instance_kind"] == "GPU":  # each instance is a process of its own
            index, visible = settings["model_instance_device_id"], os.getenv("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[int(index)] if visible else index
            )
        try:
            import tokenrt
        except ImportError as error:
            raise server.TritonModelException(
                f"This model needs tokenrt[gpu] in the server's Python: {error}. "
                "To serve only the plain model, remove this one's folder."
            ) from error
        backend = "auto" if settings["model_instance_kind"] == "GPU" else "cpu"
        self.model = tokenrt.load(Path(__file__).with_name("bundle"), backend)

    def execute(self, requests: list[Any]) -> list[Any]:
        # Tensors cross by DLPack: under NumPy 2 the server's own conversions give wrong values.
        images = [np.from_dlpack(server.get_input_tensor_by_name(x, "images")) for x in requests]
        names = sorted({name for each in requests for name in each.requested_output_names()})
        outputs = self.model.backend.run(np.concatenate(images), names)
        if "mask" in outputs:
            outputs["mask"] = self.model.result.merged[outputs["mask"]].astype(np.int32)
        ends = np.cumsum(list(map(len, images)))
        return [
            server.InferenceResponse(
                [
                    server.Tensor.from_dlpack(name, outputs[name][end - len(own) : end])
                    for name in request.requested_output_names()
                ]
            )
            for request, own, end in zip(requests, images, ends, strict=True)
        ]

    def finalize(self) -> None:
        self.model.close()
