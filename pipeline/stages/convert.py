"""The graph at a precision, and its probe, whose tolerance comes from its own measured error."""

from dataclasses import dataclass, replace

import numpy as np
import onnx

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle import LayerSummary, Precision
from tokenrt.calib.lower import lower
from tokenrt.calib.record import Calibration
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.stages.graphs import Graph
from tokenrt.pipeline.stages.reference import Reference
from tokenrt.probe import Probe, logits_of, probe_error

# (times the measured error, the least). A GPU rounds elsewhere, and may also sum in FP16.
MARGINS = {"fp32": (4, 1e-3), "fp16": (4, 0.01), "int8": (1.6, 0.01)}
WEAK_PROBE = 0.3


@dataclass(frozen=True)
class Converted:
    precision: Precision
    model: onnx.ModelProto
    layers: list[LayerSummary]
    probe: Probe
    notes: list[str]


def convert(
    graph: Graph, reference: Reference, precision: Precision, calibration: Calibration
) -> Converted:
    keep_fp32 = {*calibration.keep_fp32, *(reference.overflowing if precision != "fp32" else ())}
    lowered = lower(graph.content, precision, replace(calibration, keep_fp32=sorted(keep_fp32)))
    probe, notes = _with_tolerance(Probe.decode(reference.probe), lowered.model, precision), []
    if keep_fp32:
        unfused = f", and {', '.join(lowered.unfused)} native" if lowered.unfused else ""
        notes.append(f"{len(keep_fp32)} nodes would overflow FP16, so they stay FP32{unfused}.")
    if probe.tolerance > WEAK_PROBE and precision == "fp16":
        raise TokenrtError(
            "FP16 is too coarse for this network: its answers change. Use PRECISION=fp32."
        )
    if probe.tolerance > WEAK_PROBE:
        notes.append(f"The probe allows {probe.tolerance:.0%} of error: check with `make report`.")
    return Converted(precision, lowered.model, lowered.layers, probe, notes)


def _with_tolerance(probe: Probe, model: onnx.ModelProto, precision: Precision) -> Probe:
    backend = CpuBackend(onnx.load_from_string(model.SerializeToString()), exact_fp16=True)
    logits = logits_of(backend.run, probe.images)
    if not np.isfinite(logits).all():
        raise TokenrtError(f"This network overflows at {precision}. Use PRECISION=fp32.")
    factor, least = MARGINS[precision]
    return replace(probe, tolerance=max(factor * probe_error(logits, probe.logits), least))
