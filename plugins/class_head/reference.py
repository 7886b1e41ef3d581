"""The last MLP and the head in plain PyTorch, and the shapes that they are checked at."""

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
from tokenrt.plugins.class_head import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    (x,) = inputs
    y = F.gelu(linear(norm(x, constants, "norm", node.attributes["epsilon"]), constants, "expand"))
    y = x + linear(y, constants, "project")
    y = norm(y, constants, "last_norm", node.attributes["last_epsilon"])
    return linear(y[:, 0], constants, "head")


def case(width: int, classes: int, int8: tuple[bool, bool, bool]) -> Case:
    random = np.random.default_rng(width)
    constants = {
        **random_norm("norm", width, random),
        **random_layer("expand", (width, 4 * width), int8[0], random),
        **random_layer("project", (4 * width, width), int8[1], random),
        **random_norm("last_norm", width, random),
        **random_layer("head", (width, classes), int8[2], random),
    }
    attributes = {"epsilon": 1e-6, "last_epsilon": 1e-5}
    node = FusedNode(KIND, attributes, [Port((1, width))], Port((classes,)), constants)
    return Case(f"{KIND} {width} {classes} {types_title(int8)}", node, reference)


def cases() -> list[Case]:
    shapes = ((192, 45), (384, 1000), (768, 1000))
    return [case(*shape, (int8,) * 3) for shape in shapes for int8 in (False, True)]
