"""A probe's tolerance, and whether it is tight enough to tell a broken engine from a right one."""

import numpy as np
import onnx

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle.probe import logits_of, probe_error, probe_images
from tokenrt.calib.lower import lower
from tokenrt.calib.record import Calibration
from tokenrt.types import Precision, Size

# (factor, least): a tolerance is the CPU's error times the factor, and no less than the least.
# The margin is needed because a GPU rounds in other places, and may also sum in FP16.
MARGINS = {"fp32": (4, 1e-3), "fp16": (4, 0.01), "int8": (1.6, 0.01)}
WIDEST = 0.3


class Tolerances:
    """One graph's probe tolerances, from the probe's images and their FP32 logits."""

    def __init__(self, rewritten: bytes, images: np.ndarray, logits: np.ndarray) -> None:
        self._rewritten, self.images, self._logits = rewritten, images, logits
        # An engine that never reads its input could at best give each class's mean. It must fail.
        others = tuple(axis for axis in range(logits.ndim) if axis != 1)
        constant = np.broadcast_to(logits.mean(others, np.float64, keepdims=True), logits.shape)
        self.widest = min(WIDEST, 0.8 * probe_error(constant, logits))

    @classmethod
    def measured(cls, rewritten: bytes, size: Size) -> "Tolerances":
        images, backend = probe_images(size), _backend(onnx.load_from_string(rewritten))
        return cls(rewritten, images, logits_of(backend.run, images))

    def of_model(self, model: onnx.ModelProto, precision: Precision) -> float:
        """The probe's tolerance for this model, which is infinite if the model overflows."""
        logits = logits_of(_backend(model).run, self.images)
        if not np.isfinite(logits).all():
            return np.inf
        factor, least = MARGINS[precision]
        if self.widest > least / 10:  # under that, a GPU's rounding could not be told from a fault
            least = min(least, self.widest)
        return max(factor * probe_error(logits, self._logits), least)

    def of_int8(self, calibration: Calibration) -> float:
        return self.of_model(lower(self._rewritten, "int8", calibration).model, "int8")

    def detects_broken_engine(self, calibration: Calibration) -> bool:
        """Whether the INT8 tolerance is tight enough that a broken engine would fail the probe."""
        return self.of_int8(calibration) <= self.widest


def _backend(model: onnx.ModelProto) -> CpuBackend:
    copy = onnx.load_from_string(model.SerializeToString())  # a backend consumes its model
    return CpuBackend(copy, exact_fp16=True)
