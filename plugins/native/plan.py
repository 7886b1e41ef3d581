"""The steps of each op that is recognised among standard nodes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenrt.fused import FusedNode
from tokenrt.kernels.targets import ORIN
from tokenrt.plugins.planning import (
    ANY,
    BUSY,
    FULL,
    IDLE,
    LOADED,
    Call,
    Planner,
    Step,
    Tactic,
    View,
    call,
    dividing,
    power_of_two,
    tiles,
)
from tokenrt.plugins.projector.plan import token_sizes
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.products import (
    Finish,
    Windows,
    convolution,
    linear,
    normalised_linear,
)
from tokenrt.plugins.steps.stem import max_pool, stem_layer, stem_steps
from tokenrt.plugins.steps.tiles import MAP_TILES
from tokenrt.plugins.tokenizer.plan import tokenize

# Rows, the loads that they suit, and the one GPU that they are for.
LEVEL_SHAPES = (
    (16, (IDLE[0], BUSY[1]), None),
    (32, BUSY, None),
    (64, LOADED, None),
    (128, (200, ANY[1]), ORIN),
)
CLASS_MAP_SHAPES = ((512, (0, 200)), (2048, (FULL[0], ANY[1])))  # pixels, and what they suit


def stem(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    height, width, _ = node.inputs[0].shape
    layer, finish = _to_stored(node, stem_layer(node)), Finish(relu=bool(node.attributes["relu"]))
    is_pooled = bool(node.attributes.get("pooled"))
    stem_steps(planner, layer, inputs[0], (height, width), output, finish, is_pooled)


def convolve(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (_, height, width), settings = node.inputs[0].shape, node.attributes
    windows = Windows(height, width, int(settings["stride"]), int(settings["pad"]))
    finish = Finish(relu=bool(settings["relu"]))
    if len(inputs) > 1:
        gain = _output_gain(node) * _scale(node, 1)
        finish = replace(
            finish, residual=inputs[1], residual_gain=None if (gain == 1).all() else gain
        )
    layer = _to_stored(node, PackedLayer.read(node, "conv"))
    convolution(planner, layer, inputs[0], output, windows, MAP_TILES, finish)


def pool(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    _, height, width = node.inputs[0].shape
    max_pool(planner, inputs[0], (height, width), output)


def project(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    layer = PackedLayer.read(node, "linear")
    if "epsilon" in node.attributes:
        layer, epsilon = layer.after(*norm_of(node, "norm")), node.attributes["epsilon"]
        normalised_linear(planner, layer, inputs[0], output, epsilon, Finish(), few=True)
    else:
        linear(planner, layer, inputs[0], output, Finish(), few=True)


def tokenizers(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    """The tokens lie in blocks along a diagonal, so that one product widens them all.

    An INT8 map's tokens stay in its steps: its scale goes into its filters and its weights.
    """
    filters, weights, biases = (
        [node.constants[f"{part}{at}"].astype(np.float32) for at in range(len(inputs))]
        for part in ("filters", "weight", "bias")
    )
    scales = [_scale(node, at) for at in range(len(inputs))]
    joined = np.concatenate(list(map(np.multiply, filters, scales)), 1)
    weight = np.concatenate(list(map(np.multiply, weights, scales)))
    blocks = planner.scratch(output.rows, tiles(len(weight), 128) * 128)
    tokenize(planner, inputs, planner.constant(joined.astype(np.float16)), blocks)
    # Each output's weights are brought near 1, where FP16 keeps all their digits.
    weight = np.pad(weight, ((0, blocks.width - len(weight)), (0, 0))).T
    size, nothing = 2.0 ** np.frexp(np.abs(weight).max(1))[1], np.zeros(blocks.width)
    layer = PackedLayer(
        (weight.T / size).T.astype(np.float16), size, 0 * size, nothing + 1, nothing
    )
    bias = planner.constant(np.repeat(biases, output.rows // len(inputs), 0))
    linear(planner, layer, blocks, output, Finish(residual=bias), few=True)


def level(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (source, keys, values, *coarse), (depth, height, width) = inputs, node.inputs[0].shape
    lateral, scale = PackedLayer.read(node, "lateral"), np.array([_scale(node, 0)], np.float32)
    arguments = {
        "source": source,
        "step_size": planner.constant(scale) if source.dtype == "int8" else None,
        "keys": keys,
        "values": values,
        "lateral": planner.constant(lateral.weight),
        "affine": planner.constant(np.array([_output_gain(node), lateral.bias], np.float32)),
        "coarse": next(iter(coarse), None),
        "out": output,
    }
    tactics = []
    for rows, loads, only_sm in LEVEL_SHAPES:
        decode = call(
            "native.kernels:decode_level",
            (tiles(source.rows, rows), 1),
            arguments,
            4,
            3,
            **token_sizes(keys, values),
            HEIGHT=height,
            WIDTH=width,
            DEPTH=depth,
            N=output.width,
            RELU=bool(node.attributes["relu"]),
            ROWS=rows,
            STEP=dividing(depth, min(128, 8192 // output.width)),
        )
        tactics.append(Tactic([decode], loads, only_sm=only_sm))
    planner.steps.append(Step(source.rows, tactics))


def class_map(
    planner: Planner,
    node: FusedNode,
    inputs: list[View],
    mask: View,
    confidence: View | None = None,
) -> None:
    classes, height, width = node.inputs[0].shape
    zoom, cells = node.output.shape[0] // height, (height + 1) * (width + 1)
    spots = power_of_two(zoom * zoom)
    for wanted in dict.fromkeys((None, confidence)):
        tactics = []
        for pixels, loads in CLASS_MAP_SHAPES:
            rows = max(1, min(pixels // spots, pixels // 4))
            mapping = call(
                "native.kernels:class_map",
                (tiles(cells, rows), 1),
                {"logits": inputs[0], "mask": mask, "confidence": wanted},
                HEIGHT=height,
                WIDTH=width,
                CHANNELS=inputs[0].row,
                CLASSES=classes,
                ZOOM=zoom,
                SPOTS=spots,
                UNROLL=classes if classes <= 24 and zoom > 2 and not wanted else 1,
                ROWS=rows,
            )
            tactics.append(Tactic([mapping], loads))
        only_if = (confidence, bool(wanted)) if confidence else None
        planner.steps.append(Step(cells, tactics, only_if))


def enlarge(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    channels, height, width = node.inputs[0].shape
    columns, zoom = dividing(channels, 64), node.output.shape[1] // height
    sizes = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels, "ZOOM": zoom}
    grid, ends = (tiles(output.rows, 32), channels // columns), {"source": inputs[0], "out": output}
    _alone(planner, call("native.kernels:enlarge", grid, ends, **sizes, ROWS=32, COLUMNS=columns))


def convert(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    pair = node.constants.get("output.operand", np.outer([1, 0], np.ones(output.width)))
    operand = planner.constant((pair * [[_scale(node, 0)], [1]]).astype(np.float32))
    columns = dividing(output.width, 64)
    ends = {"source": inputs[0], "operand": operand, "out": output}
    sizes = {"TOKENS": output.rows, "WIDTH": output.width, "ROWS": 32, "COLUMNS": columns}
    grid = (tiles(output.rows, 32), output.width // columns)
    _alone(planner, call("native.kernels:convert", grid, ends, **sizes))


def mean(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), columns = inputs, dividing(output.width, 64)
    sizes = {"TOKENS": x.rows, "WIDTH": x.width, "ROWS": min(64, power_of_two(x.rows))}
    grid, ends = (x.width // columns, 1), {"source": x, "out": output}
    _alone(planner, call("native.kernels:average", grid, ends, **sizes, COLUMNS=columns))


def logits(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), ends = inputs, {"source": inputs[0], "out": output}
    sizes = {"PIXELS": x.rows, "CHANNELS": x.row, "CLASSES": x.width, "ROWS": 128}
    moving = call("native.kernels:channels_first", (tiles(x.rows, 128), x.row // 8), ends, **sizes)
    only_if = (output, True) if node.attributes.get("optional") else None
    planner.steps.append(Step(x.rows, [Tactic([moving])], only_if))


def _alone(planner: Planner, only: Call) -> None:
    planner.steps.append(Step(1, [Tactic([only])]))


def _scale(node: FusedNode, at: int) -> float:
    return float(node.constants[f"input{at}.scale"]) if node.inputs[at].dtype == "int8" else 1.0


def _output_gain(node: FusedNode) -> np.ndarray:
    """From a result to what is stored. It is positive, so it passes through a ReLU."""
    return node.constants.get("output.operand", np.ones((2, node.output.shape[0])))[0]


def _to_stored(node: FusedNode, layer: PackedLayer) -> PackedLayer:
    return layer.scaled(_output_gain(node)) if node.output.dtype == "int8" else layer


PLANS: dict[str, Callable[..., None]] = {
    "Stem": stem,
    "Convolution": convolve,
    "MaxPool": pool,
    "Linear": project,
    "Tokenizers": tokenizers,
    "Level": level,
    "ClassMap": class_map,
    "Enlarge": enlarge,
    "Convert": convert,
    "Mean": mean,
    "Logits": logits,
}
