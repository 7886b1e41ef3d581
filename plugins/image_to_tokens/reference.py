"""Image-to-Tokens in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import Case, Constants, operands, random_layer, types_title
from tokenrt.plugins.image_to_tokens import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    y = (inputs[0].permute(0, 3, 1, 2) - constants["pixels.centre"]) * constants["pixels.scale"]
    y = F.conv2d(*operands(y, constants, "stem"), constants["stem.bias"], stride=2, padding=3)
    y = F.max_pool2d(y, 3, stride=2, padding=1)
    y, weight = operands(y, constants, "patches")
    y = F.conv2d(y, weight, constants["patches.bias"], weight.shape[2:])
    return F.pad(y.flatten(2).transpose(1, 2), (0, 0, 1, 0)) + constants["positions"]


def case(
    width: int,
    size: tuple[int, int],
    int8: tuple[bool, bool],
    channels: int = 64,
    outlier: float = 1,
) -> Case:
    """`outlier` makes one channel of the stem that much larger, and changes no result."""
    random, tokens = np.random.default_rng(width), 1 + size[0] * size[1] // 256
    constants = {
        "pixels.centre": np.array([103.5, 116.3, 123.7], np.float16).reshape(3, 1, 1),
        "pixels.scale": np.array(1 / 64, np.float16),
        "positions": random.normal(0, 0.3, (1, tokens, width)).astype(np.float16),
    }
    shapes = {"stem": (channels, 3, 7, 7), "patches": (width, channels, 4, 4)}
    for (role, shape), is_int8 in zip(shapes.items(), int8, strict=True):
        constants |= random_layer(role, (int(np.prod(shape[1:])), shape[0]), is_int8, random)
        constants[f"{role}.weight"] = constants[f"{role}.weight"].T.reshape(shape)
    if outlier != 1:
        gain = np.where(np.arange(channels) == 3, outlier, 1).astype(np.float32)
        constants["stem.bias"] = constants["stem.bias"] * gain
        constants["stem.weight"] = constants["stem.weight"] * gain[:, None, None, None]
        constants["patches.weight"] = constants["patches.weight"] / gain[:, None, None]
    node = FusedNode(KIND, {}, [Port((*size, 3), "uint8")], Port((tokens, width)), constants)
    title = f"{KIND} {width} {size[0]}x{size[1]} {types_title(int8)}"
    return Case(title if outlier == 1 else f"{title} huge channel", node, reference)


def cases() -> list[Case]:
    return [
        *(case(width, (224, 224), (int8, int8)) for width in (192, 768) for int8 in (False, True)),
        case(384, (48, 80), (True, False)),
        case(96, (80, 32), (False, True), channels=32),
        case(64, (32, 48), (False, False), outlier=1e6),
    ]
