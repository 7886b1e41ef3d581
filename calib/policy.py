"""Chooses each layer's precision, range method and smoothing from agreement with FP32."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle.probe import logit_noise, logits_of
from tokenrt.calib.answers import describe_agreement
from tokenrt.calib.cost import Costs
from tokenrt.calib.layers import GraphLayer, open_with_layers
from tokenrt.calib.lower import quantised_only
from tokenrt.calib.measure import measure_ranges
from tokenrt.calib.overflow import overflowing_nodes
from tokenrt.calib.record import METHODS, SMOOTHINGS, Calibration, LayerChoice, LayerChoices, Ranges
from tokenrt.calib.tolerance import Tolerances
from tokenrt.result import ResultMaker
from tokenrt.utils.console import progress, say

# Noise is the RMS error in the logits, as a share of their standard deviation.
QUIET_NOISE = 0.02  # below this, no more layers fall back to FP16
RUINOUS_NOISE = 0.12  # above this, layers fall back whatever they cost
# The shares of INT8's saving that the fallback may cost. The small one is used if it leaves a
# bearable noise. A segmenter bears more, since noise only moves the edges in its mask.
SMALL_ALLOWANCE, LARGE_ALLOWANCE = 0.05, 0.15
BEARABLE_IN_MASKS, BEARABLE_IN_LABELS = 0.08, 0.05
WORTH_PAYING = 0.8  # the large allowance must cut the noise to this share of the small one's
REFINED_LAYERS = 6
WORTH_WIDENING = 0.7  # wider ranges must cut the probe's tolerance to this share of what it was
TRIAL_MULTIPLY_ADDS = 4e10  # the work in one trial, which sets how many images it runs


class Trials:
    """Runs choices on calibration images, and compares their logits with FP32's."""

    def __init__(self, rewritten: bytes, calibration: Calibration, images: np.ndarray) -> None:
        self.rewritten, self.calibration, self.images = rewritten, calibration, images
        self.reference = self.logits({})

    def logits(self, choices: LayerChoices) -> np.ndarray:
        model = quantised_only(self.rewritten, self.calibration.choosing(choices))
        backend = CpuBackend(model, exact_fp16=True)
        return logits_of(lambda images: backend.run(images, ["logits"]), self.images)

    def noise(self, choices: LayerChoices) -> float:
        return logit_noise(self.logits(choices), self.reference)


def probe_safe_calibration(rewritten: bytes, images: np.ndarray, probe: Tolerances) -> Calibration:
    """A rough calibration, widened to the probe's images if clipping them makes the probe too lax.

    That happens when the calibration images vary little, such as when all were taken at night.
    """
    calibration = rough_calibration(rewritten, images, probe.images)
    if (tolerance := probe.of_int8(calibration)) <= probe.widest:
        return calibration
    wider = rough_calibration(rewritten, np.concatenate([images, probe.images]), probe.images)
    if probe.of_int8(wider) > WORTH_WIDENING * tolerance:
        return calibration
    say("  These images' ranges would clip other frames, so the probe's images widen them.")
    return wider


def rough_calibration(
    rewritten: bytes, images: np.ndarray, probe_images: Sequence[np.ndarray] | np.ndarray = ()
) -> Calibration:
    """Measure the ranges, and choose each layer's settings from its own output error alone."""
    opened, layers = open_with_layers(rewritten)
    ranges = measure_ranges(rewritten, images)
    worthwhile = Costs(opened, layers).cheapest()
    choices = {}
    for name, layer in layers.items():
        choices[name] = LayerChoice("fp16")
        if layer.can_be_int8:
            choices[name] = candidates(layer, ranges[name])[0]
            if name not in worthwhile:
                choices[name] = replace(choices[name], precision="fp16")
    keep_fp32 = overflowing_nodes(opened, [*images[:64], *probe_images])
    return Calibration(choices=choices, ranges=ranges, keep_fp32=keep_fp32)


def calibrate(
    rewritten: bytes, images: np.ndarray, results: ResultMaker, probe: Tolerances
) -> Calibration:
    """The default: as much INT8 as agreement with FP32 allows."""
    opened, layers = open_with_layers(rewritten)
    calibration, costs = rank_layers(rewritten, images, probe), Costs(opened, layers)
    order = fallback_order(calibration, costs)
    trials = Trials(rewritten, calibration, images[: 2 * _images_per_trial(layers)])

    @cache
    def noise_with_fp16(*names: str) -> float:
        noise = trials.noise(with_fp16_fallback(calibration.choices, list(names)))
        say(f"  With {len(names)} more layers in FP16, the logits have {noise:.1%} noise.")
        return noise

    bearable = BEARABLE_IN_MASKS if trials.reference.ndim == 4 else BEARABLE_IN_LABELS
    cheap = affordable(calibration, costs, SMALL_ALLOWANCE)
    noise, target = noise_with_fp16(*cheap), QUIET_NOISE
    if noise <= bearable:
        order = cheap
    else:
        dearer = affordable(calibration, costs, LARGE_ALLOWANCE)
        dearer_noise = noise_with_fp16(*dearer)
        if dearer_noise > RUINOUS_NOISE:
            target = RUINOUS_NOISE
        else:
            is_worth_it = dearer_noise <= WORTH_PAYING * noise or noise > RUINOUS_NOISE
            order = dearer if is_worth_it else cheap
    count = fewest(len(order), lambda count: noise_with_fp16(*order[:count]) <= target)
    calibration = calibration.choosing(with_fp16_fallback(calibration.choices, order[:count]))
    calibration = fall_back_for_probe(rewritten, calibration, probe)
    return replace(calibration, verdict=describe_agreement(rewritten, results, calibration, images))


def fall_back_for_probe(
    rewritten: bytes, calibration: Calibration, probe: Tolerances
) -> Calibration:
    """Move layers to FP16 until the probe can tell a broken engine, unless that takes them all."""
    order = fallback_order(calibration, Costs(*open_with_layers(rewritten)))
    order = [name for name in order if calibration.choices[name].precision == "int8"]

    def falling_back(count: int) -> Calibration:
        return calibration.choosing(with_fp16_fallback(calibration.choices, order[:count]))

    count = fewest(len(order), lambda count: probe.detects_broken_engine(falling_back(count)))
    return falling_back(count) if count < len(order) else calibration


def rank_layers(rewritten: bytes, images: np.ndarray, probe: Tolerances) -> Calibration:
    """Measure what each layer alone does to the logits, and try more settings for the worst."""
    calibration = probe_safe_calibration(rewritten, images, probe)
    layers = open_with_layers(rewritten)[1]
    trials = Trials(rewritten, calibration, images[: _images_per_trial(layers)])
    choices = dict(calibration.choices)
    int8 = [name for name, choice in choices.items() if choice.precision == "int8"]
    noise = {
        name: trials.noise({name: choices[name]}) for name in progress(int8, "trying each layer")
    }
    worst = sorted(noise, key=noise.__getitem__, reverse=True)[:REFINED_LAYERS]
    for name in progress(worst, "refining the worst"):
        for choice in candidates(layers[name], calibration.ranges[name])[1:5]:
            # A setting must win clearly, since so few images can flatter one.
            if (found := trials.noise({name: choice})) < 0.9 * noise[name]:
                choices[name], noise[name] = choice, found
    sensitivity = {name: float(f"{value:.3g}") for name, value in noise.items()}
    return replace(calibration, choices=choices, sensitivity=sensitivity)


def candidates(layer: GraphLayer, ranges: Ranges) -> list[LayerChoice]:
    """The layer's INT8 settings, best first."""
    unsmoothed = min(ranges.variants["none"].error.values())

    def cost(choice: LayerChoice) -> float:
        error = ranges.variants[choice.smoothing].error[choice.method]
        return error * (1 if choice.method == "max" else 1.1)  # the error understates clipping

    options = [
        LayerChoice("int8", method, smoothing) for smoothing in SMOOTHINGS for method in METHODS
    ]
    if not layer.smooths_for_free:  # smoothing then costs a pass, so it must halve a large error
        options = [
            each
            for each in options
            if each.smoothing == "none" or (unsmoothed > 0.05 and cost(each) < unsmoothed / 2)
        ]
    return sorted(options, key=cost)


def fallback_order(calibration: Calibration, costs: Costs) -> list[str]:
    """INT8 layers, by squared noise over the cost of FP16, largest first. Noises add as squares."""
    int8 = set(calibration.sensitivity)
    fastest = costs.of(int8)
    harm = {
        name: noise**2 / max(costs.of(int8 - {name}) - fastest, 1)
        for name, noise in calibration.sensitivity.items()
    }
    return sorted(harm, key=harm.__getitem__, reverse=True)


def affordable(calibration: Calibration, costs: Costs, allowance: float) -> list[str]:
    """The layers that can fall back to FP16 for at most `allowance` of INT8's saving.

    A layer is skipped if it costs more than is left, or if its share of the saving is larger than
    its share of the squared noise.
    """
    int8, noise = set(calibration.sensitivity), calibration.sensitivity
    saving, all_noise = costs.of(()) - costs.of(int8), sum(each**2 for each in noise.values())
    left, chosen = allowance * saving, []
    for name in fallback_order(calibration, costs):
        price = costs.of(int8 - {name}) - costs.of(int8)
        if price <= left and noise[name] ** 2 * saving >= price * all_noise:
            int8, left = int8 - {name}, left - price
            chosen.append(name)
    return chosen


def with_fp16_fallback(choices: LayerChoices, names: list[str]) -> LayerChoices:
    return choices | {name: replace(choices[name], precision="fp16") for name in names}


def int8_share(choices: LayerChoices, layers: dict[str, GraphLayer]) -> float:
    int8 = sum(layers[name].multiply_adds for name in choices if choices[name].precision == "int8")
    return int8 / sum(layer.multiply_adds for layer in layers.values())


def fewest(most: int, is_enough: Callable[[int], bool], least: int = 0) -> int:
    """The smallest count that is enough, by bisection; `most` if none is."""
    if least >= most or is_enough(least):
        return least
    return least + 1 + bisect_left(range(least + 1, most), True, key=is_enough)


def _images_per_trial(layers: dict[str, GraphLayer]) -> int:
    per_image = sum(each.multiply_adds for each in layers.values())
    return int(np.clip(TRIAL_MULTIPLY_ADDS // per_image, 4, 32))
