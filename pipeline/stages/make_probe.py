"""A bundle's probe, with a tolerance that comes from its own measured error."""

import numpy as np
import onnx

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle import Precision
from tokenrt.errors import TokenrtError
from tokenrt.probe import Probe, logits_of, probe_error

# (times the measured error, the least). A GPU rounds elsewhere, and may also sum in FP16.
MARGINS = {"fp32": (4, 1e-3), "fp16": (4, 0.01), "int8": (1.6, 0.01)}


def make_probe(rewritten: bytes, shipped: bytes, images: np.ndarray, precision: Precision) -> Probe:
    reference = CpuBackend(onnx.load_from_string(rewritten))
    outputs = [reference.run(image[None]) for image in images]
    expected = np.concatenate([each["logits"] for each in outputs])
    masks = np.array([each["mask"][0] for each in outputs if "mask" in each], np.uint8)
    logits = logits_of(CpuBackend(onnx.load_from_string(shipped), exact_fp16=True).run, images)
    if not np.isfinite(logits).all():
        raise TokenrtError(f"This network overflows at {precision}. Use PRECISION=fp32.")
    noise = probe_error(logits, expected)
    factor, least = MARGINS[precision]
    return Probe(images, expected, masks, max(factor * noise, least))
