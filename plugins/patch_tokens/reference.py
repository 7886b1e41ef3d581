"""The patch embedding in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import Case, Constants, operands, random_layer, types_title
from tokenrt.plugins.patch_tokens import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    y = (inputs[0].permute(0, 3, 1, 2) - constants["pixels.centre"]) * constants["pixels.scale"]
    y, weight = operands(y, constants, "stem")
    y = F.conv2d(y, weight, constants["stem.bias"], weight.shape[2:]).flatten(2).transpose(1, 2)
    return F.pad(y, (0, 0, node.output.shape[0] - y.shape[1], 0)) + constants["positions"]


def case(width: int, size: tuple[int, int], side: int, lead: int, int8: bool) -> Case:
    random, tokens = np.random.default_rng(width), lead + (size[0] // side) * (size[1] // side)
    constants = {
        "pixels.centre": np.array([103.5, 116.3, 123.7], np.float16).reshape(3, 1, 1),
        "pixels.scale": np.array(1 / 64, np.float16),
        "positions": random.normal(0, 0.3, (1, tokens, width)).astype(np.float16),
        **random_layer("stem", (3 * side * side, width), int8, random),
    }
    constants["stem.weight"] = constants["stem.weight"].T.reshape(width, 3, side, side)
    node = FusedNode(KIND, {}, [Port((*size, 3), "uint8")], Port((tokens, width)), constants)
    return Case(f"{KIND} {width} {size[0]}x{size[1]} {types_title([int8])}", node, reference)


def cases() -> list[Case]:
    return [
        *(case(width, (224, 224), 16, 1, int8) for width in (192, 768) for int8 in (False, True)),
        case(64, (48, 80), 14, 2, True),
        case(96, (32, 48), 8, 0, False),
    ]
