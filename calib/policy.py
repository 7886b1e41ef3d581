"""Chooses each layer's precision, range method and smoothing from agreement with FP32."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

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

QUIET_NOISE = 0.02  # in the logits: no layer falls back to FP16 to get below it
RUINOUS_NOISE = 0.12  # and any does, to get below this
# Shares of INT8's saving to spend on accuracy. The small one serves if it leaves a bearable noise,
SMALL_ALLOWANCE, LARGE_ALLOWANCE = 0.05, 0.15
BEARABLE_IN_MASKS, BEARABLE_IN_LABELS = 0.08, 0.05  # which in a mask only moves edges
REFINED_LAYERS = 6
WORTH_WIDENING = 0.7  # the share of the probe's error that wider ranges may leave
TRIAL_MULTIPLY_ADDS = 4e10  # spent on images for each of the many trials


class Trials:
    """Runs choices on calibration images, beside FP32."""

    def __init__(self, rewritten: bytes, calibration: Calibration, images: np.ndarray) -> None:
        self.rewritten, self.calibration, self.images = rewritten, calibration, images
        self.reference = self.logits({})

    def logits(self, choices: LayerChoices) -> np.ndarray:
        model = quantised_only(self.rewritten, self.calibration.choosing(choices))
        backend = CpuBackend(model, exact_fp16=True)
        return logits_of(lambda images: backend.run(images, ["logits"]), self.images)

    def noise(self, choices: LayerChoices) -> float:
        return logit_noise(self.logits(choices), self.reference)


def sound_calibration(rewritten: bytes, images: np.ndarray, probe: Tolerances) -> Calibration:
    """A rough one, whose ranges also cover the probe's images if clipping those would blind it.

    That happens when the images are narrow, such as all taken at night.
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
    """Ranges, with choices made from each layer's own error alone."""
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
    order = by_harm(calibration, costs)
    trials = Trials(rewritten, calibration, images[: 2 * _trial_count(layers)])

    def noise_without(names: list[str]) -> float:
        noise = trials.noise(with_fp16_fallback(calibration.choices, names))
        say(f"  With {len(names)} more layers in FP16, the logits have {noise:.1%} noise.")
        return noise

    def noise_with(count: int) -> float:
        return noise_without(order[:count])

    bearable = BEARABLE_IN_MASKS if trials.reference.ndim == 4 else BEARABLE_IN_LABELS
    for allowance, most_noise in ((SMALL_ALLOWANCE, bearable), (LARGE_ALLOWANCE, RUINOUS_NOISE)):
        cheap = affordable(calibration, costs, allowance)
        if noise_without(cheap) <= most_noise:
            order = cheap
            count = fewest(len(order), lambda count: noise_with(count) <= QUIET_NOISE)
            break
    else:
        count = fewest(len(order), lambda count: noise_with(count) <= RUINOUS_NOISE)
    calibration = calibration.choosing(with_fp16_fallback(calibration.choices, order[:count]))
    calibration = until_probe_can_tell(rewritten, calibration, probe)
    return replace(calibration, verdict=describe_agreement(rewritten, results, calibration, images))


def until_probe_can_tell(
    rewritten: bytes, calibration: Calibration, probe: Tolerances
) -> Calibration:
    """With as many more layers in FP16 as it takes. Unchanged if only all of them would do."""
    order = by_harm(calibration, Costs(*open_with_layers(rewritten)))
    order = [name for name in order if calibration.choices[name].precision == "int8"]

    def falling_back(count: int) -> Calibration:
        return calibration.choosing(with_fp16_fallback(calibration.choices, order[:count]))

    count = fewest(len(order), lambda count: probe.can_tell(falling_back(count)))
    return falling_back(count) if count < len(order) else calibration


def rank_layers(rewritten: bytes, images: np.ndarray, probe: Tolerances) -> Calibration:
    """Measure what each layer alone does to the logits, and try more settings for the worst."""
    calibration = sound_calibration(rewritten, images, probe)
    layers = open_with_layers(rewritten)[1]
    trials = Trials(rewritten, calibration, images[: _trial_count(layers)])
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
    plain = min(ranges.variants["none"].error.values())

    def cost(choice: LayerChoice) -> float:
        error = ranges.variants[choice.smoothing].error[choice.method]
        return error * (1 if choice.method == "max" else 1.1)  # clipping hurts more than it shows

    options = [
        LayerChoice("int8", method, smoothing) for smoothing in SMOOTHINGS for method in METHODS
    ]
    if not layer.smooths_for_free:  # it takes a pass of its own, so it must repair real harm
        options = [
            each
            for each in options
            if each.smoothing == "none" or (plain > 0.05 and cost(each) < plain / 2)
        ]
    return sorted(options, key=cost)


def by_harm(calibration: Calibration, costs: Costs) -> list[str]:
    """INT8 layers, from the most noise for what FP16 would cost. Noises add as squares."""
    int8 = set(calibration.sensitivity)
    fastest = costs.of(int8)
    harm = {
        name: noise**2 / max(costs.of(int8 - {name}) - fastest, 1)
        for name, noise in calibration.sensitivity.items()
    }
    return sorted(harm, key=harm.__getitem__, reverse=True)


def affordable(calibration: Calibration, costs: Costs, allowance: float) -> list[str]:
    """FP16 fallbacks within a share of INT8's saving. None costs more than its share of noise."""
    int8, noise = set(calibration.sensitivity), calibration.sensitivity
    saving, all_noise = costs.of(()) - costs.of(int8), sum(each**2 for each in noise.values())
    left, chosen = allowance * saving, []
    for name in by_harm(calibration, costs):  # one too dear is passed over for cheaper ones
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


def _trial_count(layers: dict[str, GraphLayer]) -> int:
    return int(
        np.clip(TRIAL_MULTIPLY_ADDS // sum(each.multiply_adds for each in layers.values()), 4, 32)
    )
