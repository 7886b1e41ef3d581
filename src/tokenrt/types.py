"""The small types that options, bundles and preprocessing share. It imports nothing heavy."""

from typing import Literal

Size = tuple[int, int]  # height, width
Rgb = tuple[float, float, float]
Task = Literal["classification", "segmentation"]
Resize = Literal["crop", "stretch", "letterbox"]
Precision = Literal["fp32", "fp16", "int8"]
Plugins = Literal["auto", "on", "off"]
BackendName = Literal["auto", "tensorrt", "rtx", "cuda", "cpu", "interpreter"]
