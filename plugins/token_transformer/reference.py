"""VT's transformer in plain PyTorch, and the shapes that it is checked at."""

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
from tokenrt.plugins.token_transformer import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    y = norm(inputs[0], constants, "norm", node.attributes["epsilon"])
    keys, queries = (linear(y, constants, role) for role in ("key", "query"))
    y = y + (keys @ queries.transpose(1, 2)).softmax(-1) @ y
    y = norm(y, constants, "second_norm", node.attributes["second_epsilon"])
    return y + linear(linear(y, constants, "expand").relu(), constants, "project")


def case(width: int, tokens: int, int8: tuple[bool, ...]) -> Case:
    random = np.random.default_rng(width)
    shapes = {"key": (1, 1), "query": (1, 1), "expand": (1, 2), "project": (2, 1)}
    constants = random_norm("norm", width, random) | random_norm("second_norm", width, random)
    constants["norm.gain"] /= 3  # logits of a trained model's size
    for (role, (inputs, outputs)), is_int8 in zip(shapes.items(), int8, strict=True):
        constants |= random_layer(role, (inputs * width, outputs * width), is_int8, random)
    port, epsilons = Port((tokens, width)), {"epsilon": 1e-5, "second_epsilon": 1e-6}
    node = FusedNode(KIND, epsilons, [port], port, constants)
    return Case(f"{KIND} {width} {tokens} {types_title(int8)}", node, reference)


def cases() -> list[Case]:
    shapes = ((256, 16), (256, 32), (1024, 16), (1024, 32))
    mixed = case(96, 21, (False, True, True, False))
    return [*(case(*shape, (int8,) * 4) for shape in shapes for int8 in (False, True)), mixed]
