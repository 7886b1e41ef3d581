"""The recognised ops in plain PyTorch, and the shapes that they are checked at."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import (
    STEP,
    Case,
    Constants,
    Reference,
    linear,
    norm,
    operands,
    random_layer,
    random_norm,
)

Shape = tuple[int, ...]
Arrays = dict[str, np.ndarray]
TYPES = {False: "float16", True: "int8"}


def _case(
    kind: str,
    inputs: list[Port],
    output: Port,
    constants: Arrays,
    reference: Reference,
    **settings: float,
) -> Case:
    """Wraps `reference` so that INT8 inputs are dequantised and an INT8 output is quantised."""
    constants |= {f"input{at}.scale": np.array(STEP, np.float32) for at in range(len(inputs))}
    if output.dtype == "int8" and kind != "MaxPool":
        gain = np.random.default_rng(0).uniform(0.7, 1.3, output.shape[0 if output.is_map else -1])
        constants["output.operand"] = np.array([gain / STEP, 0 * gain], np.float32)

    def quantised(node: FusedNode, known: Constants, given: list[Tensor]) -> Tensor:
        if kind != "MaxPool":  # which pools raw INT8 values
            pairs = zip(given, inputs, strict=True)
            given = [x * STEP if port.dtype == "int8" else x for x, port in pairs]
        y = reference(node, known, given)
        if "output.operand" not in known:
            return y
        gain = known["output.operand"][0]
        return (y * (gain[:, None, None] if output.is_map else gain)).round().clamp(-128, 127)

    def describe(ports: list[Port]) -> str:
        return " ".join(f"{'x'.join(map(str, port.shape))} {port.dtype}" for port in ports)

    title = f"{kind} {describe(inputs[:2])} to {describe([output])}"
    if "side" in settings:
        title += f" by {settings['side']}"
    return Case(title, FusedNode(kind, settings, inputs, output, constants), quantised)


def _random_convolution(role: str, shape: Shape, int8: bool) -> Arrays:
    depth = int(np.prod(shape[1:]))
    layer = random_layer(role, (depth, shape[0]), int8, np.random.default_rng(shape))
    return layer | {f"{role}.weight": layer[f"{role}.weight"].T.reshape(shape)}


def stem(size: Shape, int8: bool, pooled: bool = False) -> Case:
    def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
        y = (inputs[0].permute(0, 3, 1, 2) - constants["pixels.centre"]) * constants["pixels.scale"]
        y = F.conv2d(*operands(y, constants, "stem"), constants["stem.bias"], 2, 3).relu()
        return F.max_pool2d(y, 3, 2, 1) if pooled else y

    constants = _random_convolution("stem", (64, 3, 7, 7), int8)
    constants["pixels.centre"] = np.array([103.5, 116.3, 123.7], np.float16).reshape(3, 1, 1)
    constants["pixels.scale"] = np.array(1 / 64, np.float16)
    shrink = 4 if pooled else 2
    image, output = Port((*size, 3), "uint8"), (64, size[0] // shrink, size[1] // shrink)
    stored = Port(output, TYPES[int8])
    return _case("Stem", [image], stored, constants, reference, relu=True, pooled=pooled)


def convolution(shape: Shape, outputs: int, side: int, stride: int, int8: tuple[bool, ...]) -> Case:
    """`int8` has a flag for the input, the output and, if there is one, the residual."""

    def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
        x, weight = operands(inputs[0], constants, "conv")
        y = F.conv2d(x, weight, constants["conv.bias"], stride, side // 2)
        y = sum(inputs[1:], y)
        return y.relu() if side > 1 else y

    made = (outputs, *((length - 1) // stride + 1 for length in shape[1:]))
    inputs = [Port(shape, TYPES[int8[0]]), *(Port(made, TYPES[each]) for each in int8[2:])]
    output = Port(made, TYPES[int8[1]])
    constants = _random_convolution("conv", (outputs, shape[0], side, side), int8[0])
    settings = {"stride": stride, "pad": side // 2, "relu": side > 1, "side": side}
    return _case("Convolution", inputs, output, constants, reference, **settings)


def max_pool(shape: Shape, int8: bool) -> Case:
    ports = Port(shape, TYPES[int8]), Port((shape[0], shape[1] // 2, shape[2] // 2), TYPES[int8])
    return _case("MaxPool", [ports[0]], ports[1], {}, lambda _, __, x: F.max_pool2d(x[0], 3, 2, 1))


def projection(shape: Shape, outputs: int, int8: bool, normalised: bool) -> Case:
    def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
        x = norm(inputs[0], constants, "norm", 1e-5) if normalised else inputs[0]
        return linear(x, constants, "linear")

    random = np.random.default_rng(outputs)
    constants = random_layer("linear", (shape[-1], outputs), int8, random)
    constants |= random_norm("norm", shape[-1], random)
    given = Port(shape, TYPES[int8 and not normalised])
    settings = {"epsilon": 1e-5} if normalised else {}
    case = _case("Linear", [given], Port((*shape[:-1], outputs)), constants, reference, **settings)
    return replace(case, title=f"{case.title} after a norm, {TYPES[int8]}") if normalised else case


def tokenizers(shapes: list[Shape], width: int, int8: tuple[bool, ...]) -> Case:
    def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
        tokens = [
            (constants[f"filters{at}"] @ x).softmax(-1) @ x.mT @ constants[f"weight{at}"]
            + constants[f"bias{at}"]
            for at, x in enumerate(each.flatten(2) for each in inputs)
        ]
        return torch.cat(tokens, 1)

    random, constants = np.random.default_rng(width), Arrays()
    for at, (channels, *_) in enumerate(shapes):
        layer = random_layer("widen", (channels, width), False, random)
        constants |= {f"{part}{at}": layer[f"widen.{part}"] for part in ("weight", "bias")}
        filters = random.normal(0, 3 * channels**-0.5, (8, channels))
        constants[f"filters{at}"] = filters.astype(np.float16)
    inputs = [Port(shape, TYPES[each]) for shape, each in zip(shapes, int8, strict=True)]
    return _case("Tokenizers", inputs, Port((8 * len(shapes), width)), constants, reference)


def level(shape: Shape, width: int, int8: tuple[bool, bool], is_top: bool = False) -> Case:
    def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
        features, keys, values, *coarse = inputs
        update = (features.flatten(2).mT @ keys.mT).softmax(-1) @ values
        y = features + update.mT.unflatten(2, shape[1:])
        y = F.conv2d(y, constants["lateral.weight"], constants["lateral.bias"])
        return (y + _enlarged(coarse[0], 2)).relu() if coarse else y

    inputs = [Port(shape, TYPES[int8[0]]), *[Port((8, shape[0]))] * 2]
    if not is_top:
        inputs.append(Port((width, shape[1] // 2, shape[2] // 2)))
    output = Port((width, *shape[1:]), TYPES[int8[1]])
    constants = _random_convolution("lateral", (width, shape[0], 1, 1), False)
    case = _case("Level", inputs, output, constants, reference, relu=not is_top)
    return replace(case, input_scale=0.3)


def class_map(shape: Shape, zoom: int, dtype: str = "uint8") -> Case:
    def judge(mask: Tensor, confidence: Tensor, inputs: list[Tensor]) -> str | None:
        """A class may differ from the exact one only where the two are tied."""
        logits = _enlarged(inputs[0].double(), zoom)
        if mask.min() < 0 or mask.max() >= shape[0]:
            return "its mask is not all written"
        if (logits.amax(1) - logits.gather(1, mask[:, None].long())[:, 0]).max() > 1e-5:
            return "its mask is wrong"
        error = (confidence - logits.softmax(1).amax(1)).abs()
        return None if (error < 1e-3).all() else "its confidence is wrong"

    output = Port((shape[1] * zoom, shape[2] * zoom), dtype)
    case = _case(
        "ClassMap", [Port(shape)], output, {}, lambda _, __, x: _enlarged(x[0], zoom).argmax(1)
    )
    return replace(case, node=replace(case.node, more_outputs=(Port(output.shape),)), judge=judge)


def small_passes() -> list[Case]:
    def same(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
        return inputs[0]

    shape, larger = (96, 5, 7), Port((96, 15, 21))
    return [
        _case("Enlarge", [Port(shape)], larger, {}, lambda _, __, x: _enlarged(x[0], 3)),
        _case("Convert", [Port(shape)], Port(shape, "int8"), {}, same),
        _case("Convert", [Port(shape, "int8")], Port(shape), {}, same),
        _case("Convert", [Port((16, 256))], Port((16, 256), "int8"), {}, same),
        _case("Mean", [larger], Port((96,)), {}, lambda _, __, x: x[0].mean((2, 3))),
        _case("Mean", [Port((16, 256))], Port((256,)), {}, lambda _, __, x: x[0].mean(1)),
        _case("Logits", [Port((11, 9, 15))], Port((11, 9, 15), "float32"), {}, same),
    ]


def _enlarged(x: Tensor, zoom: int) -> Tensor:
    return F.interpolate(x, scale_factor=zoom, mode="bilinear")


def cases() -> list[Case]:
    """VT-FPN-R18's shapes at 352x480, some of R50's, and others that fit no tile."""
    maps: list[Shape] = [(64 << at, 88 >> at, 120 >> at) for at in range(4)]
    found = []
    for int8 in (False, True):
        found += [stem((352, 480), int8, pooled=True), stem((62, 90), int8)]
        found += [max_pool((64, 46, 62), int8)]
        found += [convolution(shape, shape[0], 3, 1, (int8,) * 3) for shape in maps]
        found += [convolution(maps[2], 512, side, 2, (int8, int8)) for side in (1, 3)]
        found += [convolution(maps[0], 11, 1, 1, (int8, False))]
        found += [tokenizers(maps, 256, (int8, int8, int8, False))]
        found += [level(maps[0], 64, (int8, int8)), level((1024, 6, 10), 128, (int8, False))]
        found += [projection((16, 256), 256, int8, True), projection((512,), 1000, int8, False)]
    return [
        *found,
        convolution((96, 13, 9), 96, 3, 2, (True, False, True)),
        convolution((32, 7, 10), 160, 5, 1, (False, True, False)),
        tokenizers([(256 << at, 24 >> at, 40 >> at) for at in range(4)], 1024, (True,) * 4),
        level(maps[3], 64, (False, False), is_top=True),
        class_map((11, 88, 120), 4),
        class_map((255, 5, 7), 8, "int32"),
        class_map((19, 9, 14), 3),
        class_map((2, 33, 47), 1),
        *small_passes(),
    ]
