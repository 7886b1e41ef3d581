"""The MLP in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import (
    Case,
    Constants,
    linear,
    norm,
    random_layer,
    random_norm,
    types_title,
)
from tokenrt.plugins.mlp import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    (x,) = inputs
    y = F.gelu(linear(norm(x, constants, "norm", node.attributes["epsilon"]), constants, "expand"))
    return x + linear(y, constants, "project")


def random_mlp(
    width: int, int8: tuple[bool, ...], random: np.random.Generator
) -> dict[str, np.ndarray]:
    return {
        **random_norm("norm", width, random),
        **random_layer("expand", (width, 4 * width), int8[0], random),
        **random_layer("project", (4 * width, width), int8[1], random),
    }


def case(width: int, tokens: int, int8: tuple[bool, bool]) -> Case:
    port, constants = Port((tokens, width)), random_mlp(width, int8, np.random.default_rng(width))
    node = FusedNode(KIND, {"epsilon": 1e-6}, [port], port, constants)
    return Case(f"{KIND} {width} {tokens} {types_title(int8)}", node, reference)


def cases() -> list[Case]:
    return [
        *(case(width, 197, (int8, int8)) for width in (192, 768) for int8 in (False, True)),
        case(64, 21, (True, False)),
        case(96, 2, (False, True)),
    ]
