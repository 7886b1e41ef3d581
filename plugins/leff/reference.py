"""LeFF in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
import torch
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
from tokenrt.plugins.leff import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    (x,), epsilon = inputs, node.attributes["epsilon"]
    grid = (int(node.attributes["grid_height"]), int(node.attributes["grid_width"]))
    y = F.gelu(linear(norm(x[:, 1:], constants, "norm", epsilon), constants, "expand"))
    y = y.unflatten(1, grid).permute(0, 3, 1, 2)
    y = F.conv2d(y, constants["mix.weight"], constants["mix.bias"], padding=1, groups=y.shape[1])
    y = linear(F.gelu(y).permute(0, 2, 3, 1).flatten(1, 2), constants, "project")
    y = F.gelu(y) if node.attributes["last_gelu"] else y
    return x + torch.cat([norm(x[:, :1], constants, "class_norm", epsilon), y], 1)


def case(
    width: int, grid: tuple[int, int], int8: tuple[bool, bool], last_gelu: bool = False
) -> Case:
    random, depth, patches = np.random.default_rng(width), 4 * width, grid[0] * grid[1]
    constants = {
        **random_norm("class_norm", width, random),
        **random_norm("norm", width, random),
        **random_layer("expand", (width, depth), int8[0], random),
        "mix.weight": random.normal(0, 0.4, (depth, 1, 3, 3)).astype(np.float16),
        "mix.bias": random.normal(0, 0.1, depth).astype(np.float16),
        **random_layer("project", (depth, width), int8[1], random),
    }
    attributes = {"grid_height": grid[0], "grid_width": grid[1], "epsilon": 1e-6}
    tokens = Port((1 + patches, width))
    node = FusedNode(KIND, attributes | {"last_gelu": int(last_gelu)}, [tokens], tokens, constants)
    return Case(f"{KIND} {width} {grid[0]}x{grid[1]} {types_title(int8)}", node, reference)


def cases() -> list[Case]:
    shapes = [(192, (14, 14)), (384, (14, 14)), (768, (14, 14)), (192, (9, 19))]
    return [
        *(case(*shape, (int8, int8)) for shape in shapes for int8 in (False, True)),
        case(64, (3, 48), (True, False), last_gelu=True),
        case(160, (7, 2), (False, True), last_gelu=True),
    ]
