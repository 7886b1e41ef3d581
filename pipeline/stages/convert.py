"""The graph at a precision, and its probe, whose tolerance comes from its own measured error."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
import onnx

from tokenrt.bundle.manifest import LayerSummary
from tokenrt.bundle.probe import Probe
from tokenrt.calib.lower import lower
from tokenrt.calib.record import Calibration
from tokenrt.calib.tolerance import Tolerances
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.stages.graphs import ModelGraph
from tokenrt.pipeline.stages.reference import ReferenceRun
from tokenrt.types import Precision


@dataclass(frozen=True)
class Converted:
    precision: Precision
    calibration: Calibration
    model: onnx.ModelProto
    layers: list[LayerSummary]
    probe: Probe
    notes: list[str]


def convert(
    graph: ModelGraph,
    reference: ReferenceRun,
    precision: Precision,
    calibration: Calibration,
    has_random_weights: bool,
) -> Converted:
    probe = Probe.decode(reference.probe)
    tolerances = Tolerances(graph.content, probe.images, probe.logits)
    keep_fp32 = {*calibration.keep_fp32, *(reference.overflowing if precision != "fp32" else ())}
    safe = msgspec.structs.replace(calibration, keep_fp32=sorted(keep_fp32))
    lowered = lower(graph.content, precision, safe)
    tolerance = tolerances.of_model(lowered.model, precision)
    if not np.isfinite(tolerance):
        raise TokenrtError(f"This network overflows at {precision}. Use PRECISION=fp32.")
    if tolerance > tolerances.widest and not has_random_weights:
        choices = _safer(graph, safe, tolerances).choices
        if choices == calibration.choices:
            raise TokenrtError(_why_too_wide(precision, calibration, tolerance, tolerances.widest))
        verdict = "More layers than the stored ranges chose are FP16, so that the probe is strict."
        mended = msgspec.structs.replace(calibration, choices=choices, verdict=verdict)
        return convert(graph, reference, precision, mended, has_random_weights)
    notes = [lowered.why_not_int8] if lowered.why_not_int8 else []
    if keep_fp32:
        unfused = f", and {', '.join(lowered.unfused)} native" if lowered.unfused else ""
        notes.append(f"{len(keep_fp32)} nodes would overflow FP16, so they stay FP32{unfused}.")
    probe = replace(probe, tolerance=tolerance)
    return Converted(precision, calibration, lowered.model, lowered.layers, probe, notes)


def _safer(graph: ModelGraph, calibration: Calibration, tolerances: Tolerances) -> Calibration:
    """Move layers to FP16 until the probe is strict enough, for stored ranges only.

    Choices that the user made are never changed.
    """
    if calibration.custom or calibration.inputs or not calibration.sensitivity:
        return calibration
    from tokenrt.calib.policy import fall_back_for_probe

    return fall_back_for_probe(graph.content, calibration, tolerances)


def _why_too_wide(
    precision: Precision, calibration: Calibration, tolerance: float, widest: float
) -> str:
    if precision == "fp32" or widest < 1e-3:
        return (
            "This network gives nearly the same logits for every image, so no probe could tell a "
            "broken engine. Check its weights, MEAN and STD. If it is only for timing, add "
            "WEIGHTS=random."
        )
    advice = "Use PRECISION=fp32."
    if precision == "int8":
        advice = "Give CALIB images that vary more, or use PRECISION=fp16."
        if calibration.custom:
            advice = f"Set more layers to fp16 in the precision file. Or: {advice}"
    return (
        f"{precision.upper()} is too coarse for this network: its probe would have to allow "
        f"{tolerance:.1%} of error, and past {widest:.1%} it could not tell a broken engine. "
        + advice
    )
