"""Attention for one query in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
from torch import Tensor

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import (
    Case,
    Constants,
    attention,
    linear,
    norm,
    random_layer,
    random_norm,
    random_smoothing,
    types_title,
)
from tokenrt.plugins.class_attention import KIND

ROLES = ("query", "key", "value", "project")


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    (x,), asker = inputs, [int(node.attributes["asker"])]
    y = norm(x, constants, "norm", node.attributes["epsilon"])
    query, key, value = (linear(y, constants, role) for role in ROLES[:3])
    mixed = attention(query[:, asker], key, value, node.attributes["heads"])
    return x[:, asker] + linear(mixed, constants, "project")


def case(width: int, tokens: int, asker: int, int8: tuple[bool, ...], smoothed: str = "") -> Case:
    random = np.random.default_rng(width)
    constants = random_norm("norm", width, random)
    constants["norm.gain"] /= 2  # logits of a trained model's size
    for role, is_int8 in zip(ROLES, int8, strict=True):
        constants |= random_layer(role, (width, width), is_int8, random)
    constants |= random_smoothing(smoothed, width, random) if smoothed else {}
    attributes = {"heads": width // 64, "asker": asker, "epsilon": 1e-6}
    node = FusedNode(KIND, attributes, [Port((tokens, width))], Port((1, width)), constants)
    return Case(f"{KIND} {width} {tokens} {types_title(int8)}", node, reference)


def cases() -> list[Case]:
    return [
        *(case(width, 197, 0, (False, True, True, False)) for width in (192, 384, 768)),
        *(case(width, 12, 11, (False,) * 4) for width in (192, 384, 768)),
        case(64, 21, 20, (True,) * 4, smoothed="value"),
    ]
