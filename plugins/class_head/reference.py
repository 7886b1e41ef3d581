"""The last MLP and the head in plain PyTorch, and the shapes that they are checked at."""

import numpy as np
from torch import Tensor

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
from tokenrt.plugins.mlp import reference as mlp


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    y = mlp.reference(node, constants, inputs)
    y = norm(y, constants, "last_norm", node.attributes["last_epsilon"])
    return linear(y[:, 0], constants, "head")


def case(width: int, classes: int, int8: tuple[bool, bool, bool]) -> Case:
    random = np.random.default_rng(width)
    constants = {
        **mlp.random_mlp(width, int8, random),
        **random_norm("last_norm", width, random),
        **random_layer("head", (width, classes), int8[2], random),
    }
    attributes = {"epsilon": 1e-6, "last_epsilon": 1e-5}
    node = FusedNode(KIND, attributes, [Port((1, width))], Port((classes,)), constants)
    return Case(f"{KIND} {width} {classes} {types_title(int8)}", node, reference)


def cases() -> list[Case]:
    shapes = ((192, 45), (384, 1000), (768, 1000))
    return [case(*shape, (int8,) * 3) for shape in shapes for int8 in (False, True)]
