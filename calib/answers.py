"""Runs a graph at a given precision, and turns its outputs into answers as a report does."""

from dataclasses import dataclass

import numpy as np

from tokenrt.backends.cpu import CpuBackend
from tokenrt.calib.lower import lower
from tokenrt.calib.record import Calibration
from tokenrt.data.metrics import agreement, answer_of
from tokenrt.result import ResultMaker
from tokenrt.types import Precision
from tokenrt.utils.console import progress
from tokenrt.utils.parallel import in_parallel


@dataclass(frozen=True)
class Answerer:
    backend: CpuBackend
    results: ResultMaker

    @classmethod
    def at(
        cls, rewritten: bytes, results: ResultMaker, precision: Precision, calibration: Calibration
    ) -> "Answerer":
        model = lower(rewritten, precision, calibration).model
        return cls(CpuBackend(model, exact_fp16=True), results)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """A prepared image's class, or its class map."""
        name = "mask" if "mask" in self.backend.outputs else "logits"
        output = self.backend.run(image[None], [name])[name][0]
        return answer_of(self.results(output, image.shape[:2]))


def describe_agreement(
    rewritten: bytes, results: ResultMaker, calibration: Calibration, images: np.ndarray
) -> str:
    fp32 = Answerer.at(rewritten, results, "fp32", calibration)
    int8 = Answerer.at(rewritten, results, "int8", calibration)
    shares = in_parallel(lambda image: agreement(int8(image), fp32(image)), images)
    share = np.mean(list(progress(shares, "comparing with FP32", len(images))))
    return (
        f"INT8's agreement with FP32 is {share:.2%} on the {len(images)} calibration images. "
        "A report measures it on others."
    )
