"""Puts Q/DQ nodes around the chosen layers.

Scales are FP32, since FP16 scales have failed to build on Orin. Residual streams of
transformers, LayerNorm and softmax are never quantised.
"""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.calib.layers import GraphLayer, find_skips, reads_int8_maps
from tokenrt.calib.record import Calibration, LayerChoice, Ranges
from tokenrt.graphs.groups import OpenGraph, add_beside, group_of, prefix_of
from tokenrt.graphs.nodes import constant_operand, producer, sole_reader

SMALLEST_SCALE = 1e-4  # not subnormal, even in FP16


def input_scale(amax: float) -> np.ndarray:
    return np.array(max(amax / 127, SMALLEST_SCALE), np.float32)


def quantise_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round (outputs, inputs, taps) weights to INT8. Also returns a scale for each output."""
    peaks = np.abs(weight).max((1, 2))
    scales = np.where(peaks > 0, np.maximum(peaks / 127, 1e-7), SMALLEST_SCALE).astype(np.float32)
    exact = weight / scales[:, None, None]
    steps = np.rint(exact)
    if weight.shape[2] > 1:
        # Neighbouring pixels are alike, so what matters most is the sum of a kernel's errors.
        # Round the taps that were nearest a tie the other way, until that is under half a step.
        excess = np.rint((steps - exact).sum(2, keepdims=True))
        direction = np.sign(excess)
        rank = np.argsort(np.argsort(direction * (exact - steps), 2), 2)
        steps -= direction * (rank < np.abs(excess))
    return steps.clip(-127, 127).astype(np.int8), scales


def quantise(
    opened: OpenGraph, layers: dict[str, GraphLayer], calibration: Calibration
) -> set[int]:
    """Add the Q/DQ nodes. Returns the ids of the nodes that must be FP32, as the scales are."""
    graph = opened.graph
    chosen = {name: each for name, each in calibration.choices.items() if each.precision == "int8"}
    skips = [skip for skip in find_skips(graph, layers) if skip.convolution in chosen]
    original = {id(node) for node in graph.nodes}
    fp32_nodes: set[int] = set()
    shared: dict[str, gs.Variable] = {}  # one quantiser for each tensor, or TensorRT cannot fuse it
    # All smoothing comes first, since it may fold into the weights of an earlier layer.
    smoothed = {
        name: _smooth(graph, layers[name], choice, calibration.ranges[name])
        for name, choice in chosen.items()
    }
    for name, (scale, gain, shift) in smoothed.items():
        node = layers[name].node
        if (x := node.inputs[0]).name not in shared:
            shared[x.name] = _add_qdq(graph, node, x, scale)
        node.inputs[0] = shared[x.name]
        fp32_nodes |= _quantise_weights(graph, layers[name], calibration.ranges[name], gain, shift)
    for skip in skips:
        x = skip.add.inputs[skip.at]
        if x.name not in shared and skip.name in calibration.ranges:
            amax = calibration.ranges[skip.name].variants["none"].amax
            scale = input_scale(amax[chosen[skip.convolution].method])
            shared[x.name] = _add_qdq(graph, skip.add, x, scale)
        skip.add.inputs[skip.at] = shared.get(x.name, x)
    for rounded in shared.values():
        _leave_only_int8(opened, rounded)
    return fp32_nodes | ({id(node) for node in graph.nodes} - original)


def _leave_only_int8(opened: OpenGraph, rounded: gs.Variable) -> None:
    """If a map's other readers accept INT8, give them the quantised map too.

    The map is then also quantised before a MaxPool that makes it, so that the pooling is INT8.
    """
    quantiser = rounded.inputs[0].inputs[0].inputs[0]  # back through the DequantizeLinear
    x = quantiser.inputs[0]
    others = [node for node in x.outputs if node is not quantiser]
    if group_of(quantiser) in opened.groups or not all(reads_int8_maps(opened, n) for n in others):
        return
    for reader in (*others, *(opened.groups[group_of(node)] for node in others)):
        reader.inputs = [rounded if each is x else each for each in reader.inputs]
    pool = producer(x, "MaxPool")
    if pool and group_of(pool) not in opened.groups and sole_reader(pool.inputs[0]):
        scale = quantiser.inputs[1].values  # rounding keeps order, so the result is the same
        pool.inputs[0] = _add_qdq(opened.graph, pool, pool.inputs[0], scale)


def _quantise_weights(
    graph: gs.Graph, layer: GraphLayer, ranges: Ranges, gain: np.ndarray, shift: np.ndarray
) -> set[int]:
    node, weight = layer.node, layer.weight
    steps, scales = quantise_weight(weight / gain[:, None])
    # Correct the bias for the smoothing's shift, and for the mean error of the rounded weights.
    rounded = steps.sum(2, np.float64) * scales[:, None]
    correction = weight.sum(2) @ ranges.mean - rounded @ (ranges.mean * gain + shift)
    steps = steps.reshape(node.inputs[1].shape) if layer.is_convolution else steps[..., 0].T
    parts = {"weight": steps, "weight_scale": scales, "weight_zero": np.zeros(len(scales), np.int8)}
    constants = [_constant(node, part, value) for part, value in parts.items()]
    axis = 0 if layer.is_convolution else 1
    node.inputs[1] = add_beside(graph, node, "DequantizeLinear", "weight_dq", *constants, axis=axis)
    return {id(node), id(_add_to_bias(graph, layer, correction))}


def _smooth(
    graph: gs.Graph, layer: GraphLayer, choice: LayerChoice, ranges: Ranges
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make the layer's input `x * gain + shift`. Returns its scale, that gain and that shift."""
    node, variant = layer.node, ranges.variants[choice.smoothing]
    scale = input_scale(variant.amax[choice.method])
    gain, shift = np.ones(len(ranges.mean)), np.zeros(len(ranges.mean))
    if choice.smoothing == "none":
        return scale, gain, shift
    gain, x = np.array(variant.gain), node.inputs[0]
    if ranges.centre:  # shift by a multiple of the scale, so that zero stays exact
        shift = np.rint(-np.array(ranges.centre) * gain / scale) * scale
    if earlier := layer.preceding_norm or layer.preceding_convolution:
        for constant, added in zip(earlier.inputs[1:], (0, shift), strict=False):
            constant.values = (constant.values.T * gain + added).T.astype(np.float32)
    elif layer.is_convolution:
        factor = _constant(node, "gain", gain[:, None, None])
        node.inputs[0] = add_beside(graph, node, "Mul", "smooth", x, factor)
    else:
        factor, offset = _constant(node, "gain", gain), _constant(node, "shift", shift)
        x = add_beside(graph, node, "Mul", "smooth", x, factor)
        node.inputs[0] = add_beside(graph, node, "Add", "centre", x, offset)
    return scale, gain, shift


def _add_qdq(graph: gs.Graph, node: gs.Node, x: gs.Tensor, scale: np.ndarray) -> gs.Variable:
    constants = _constant(node, "input_scale", scale), _constant(node, "input_zero", np.int8(0))
    steps = add_beside(graph, node, "QuantizeLinear", "q", x, *constants)
    return add_beside(graph, node, "DequantizeLinear", "dq", steps, *constants)


def _add_to_bias(graph: gs.Graph, layer: GraphLayer, amount: np.ndarray) -> gs.Node:
    """Returns the node that holds the bias."""
    node, y = layer.node, layer.node.outputs[0]
    if layer.is_convolution:
        old = node.inputs[2].values if len(node.inputs) > 2 else 0
        node.inputs = [*node.inputs[:2], _constant(node, "bias", old + amount)]
        return node
    add = sole_reader(y, "Add")
    if add and (operand := constant_operand(add)) and operand[1].shape == amount.shape:
        add.inputs = [y, _constant(node, "bias", operand[1] + amount)]
        return add
    unbiased = node.outputs[0] = gs.Variable(f"{prefix_of(node)}:unbiased", y.dtype, y.shape)
    biased = add_beside(graph, node, "Add", "bias_add", unbiased, _constant(node, "bias", amount))
    add = biased.inputs[0]
    add.outputs = [y]
    return add


def _constant(node: gs.Node, part: str, value: np.ndarray | np.generic) -> gs.Constant:
    array = np.array(value, np.int8 if value.dtype == np.int8 else np.float32, order="C")
    return gs.Constant(f"{prefix_of(node)}.{part}", array)
