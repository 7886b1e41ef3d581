"""Measures each layer's range under each smoothing. ModelOpt's calibrators find where to clip."""

import warnings

import numpy as np
import torch

from tokenrt.calib.int8 import input_scale, quantise_weight
from tokenrt.calib.layers import GraphLayer, open_with_layers
from tokenrt.calib.observe import Observed, observe
from tokenrt.calib.record import SMOOTHINGS, Method, Ranges, Smoothing, Variant
from tokenrt.utils.console import progress

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # ModelOpt warns about optional packages that are missing
    from modelopt.torch.quantization.calib import HistogramCalibrator, MseCalibrator

PERCENTILE = 99.995


def measure_ranges(rewritten: bytes, images: np.ndarray) -> dict[str, Ranges]:
    opened, layers = open_with_layers(rewritten)
    sites = observe(opened.graph, layers, images)
    return {
        name: _ranges(sites[name], layers.get(name)) for name in progress(sites, "choosing ranges")
    }


def _ranges(site: Observed, layer: GraphLayer | None) -> Ranges:
    low, high, rows = np.min(site.lows, 0), np.max(site.highs, 0), np.concatenate(site.rows)
    if layer is None:  # a skip connection
        return Ranges([], [], {"none": Variant(_amax_by_method(rows, np.maximum(high, -low)), {})})
    centre = _four_digits((low + high) / 2) if not layer.is_convolution else []
    variants: dict[Smoothing, Variant] = {}
    for smoothing in SMOOTHINGS:
        origin = np.array(centre if centre and smoothing != "none" else 0, np.float32)
        reach = np.maximum(high - origin, origin - low)
        gain: list[float] = []
        if smoothing != "none":
            gain = _four_digits(smoothing_gain(reach, layer.weight, float(smoothing)))
        factor = np.array(gain or [1], np.float32)
        smoothed = (rows - origin) * factor
        amax = _amax_by_method(smoothed, reach * factor)
        errors = _errors(smoothed, layer.weight / factor[:, None], amax)
        variants[smoothing] = Variant(amax, errors, gain)
    return Ranges(_four_digits(np.mean(site.means, 0)), centre, variants)


def smoothing_gain(reach: np.ndarray, weight: np.ndarray, alpha: float) -> np.ndarray:
    """SmoothQuant's factor for each input channel, from its largest input and weight."""
    if len(reach) == 1:
        return np.ones(1)
    inputs, weights = _floored(reach, 20), _floored(np.abs(weight).max((0, 2)), 1e5)
    gain = np.clip(weights ** (1 - alpha) / inputs**alpha, 1e-4, 1e4)
    return np.asarray(gain * 8 / (gain * inputs).max())  # a range that suits FP16


def _floored(peaks: np.ndarray, times: float) -> np.ndarray:
    """Raise each peak to at least the median / `times`: a dead channel may wake on other images."""
    typical = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    return np.maximum(peaks, typical / times)


def _amax_by_method(rows: np.ndarray, reach: np.ndarray) -> dict[Method, float]:
    peak = float(reach.max())  # over all values seen, since the sampled rows may lack the extremes
    if not rows.any():
        return {"max": peak, "percentile": peak, "mse": peak}
    histogram = HistogramCalibrator(8, None, False)
    # The histogram's own "mse" passes its arguments in the wrong places in ModelOpt 0.49.
    search = MseCalibrator(
        torch.tensor(peak),
        step_size=0.1,
        start_multiplier=0.3,
        stop_multiplier=1.0,
        quant_func=lambda x, amax: torch.from_numpy(_fake_quantised(x.numpy(), float(amax))),
    )
    for calibrator in (histogram, search):
        calibrator.collect(torch.from_numpy(rows))
    clipped = float(histogram.compute_amax("percentile", percentile=PERCENTILE))
    return {"max": peak, "percentile": clipped or peak, "mse": float(search.compute_amax())}


def _errors(rows: np.ndarray, weight: np.ndarray, amax: dict[Method, float]) -> dict[Method, float]:
    """For each method, the layer's RMS output noise over signal, taking channels as independent."""
    steps, scales = quantise_weight(weight)
    power, variance = np.square(weight).sum((0, 2)), rows.var(0)
    from_weights = np.square(steps * scales[:, None, None] - weight).sum((0, 2)) @ variance
    signal = max(float(power @ variance), 1e-30)
    errors = {}
    for method, limit in amax.items():
        from_inputs = np.square(_fake_quantised(rows, limit) - rows).mean(0) @ power
        errors[method] = _four_digits(np.sqrt((from_inputs + from_weights) / signal))[0]
    return errors


def _fake_quantised(values: np.ndarray, amax: float) -> np.ndarray:
    scale = input_scale(amax)
    return np.asarray(np.rint(values / scale).clip(-128, 127) * scale)


def _four_digits(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in np.atleast_1d(values)]
