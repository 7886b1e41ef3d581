"""Attention in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
from torch import Tensor

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.attention import KIND
from tokenrt.plugins.cases import (
    Case,
    Constants,
    attention,
    linear,
    norm,
    random_layer,
    random_norm,
    types_title,
)


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    (x,) = inputs
    qkv = linear(norm(x, constants, "norm", node.attributes["epsilon"]), constants, "qkv")
    queries, keys, values = qkv.chunk(3, 2)
    mixed = attention(queries, keys, values, node.attributes["heads"])
    return (x + linear(mixed, constants, "project"))[:, : node.output.shape[0]]


def case(width: int, tokens: int, int8: tuple[bool, bool], head: int = 64, read: int = 0) -> Case:
    random = np.random.default_rng(width)
    constants = {
        **random_norm("norm", width, random),
        **random_layer("qkv", (width, 3 * width), int8[0], random),
        **random_layer("project", (width, width), int8[1], random),
    }
    constants["norm.gain"] /= 2  # logits of a trained model's size
    attributes, output = {"heads": width // head, "epsilon": 1e-6}, Port((read or tokens, width))
    node = FusedNode(KIND, attributes, [Port((tokens, width))], output, constants)
    title = f"{KIND} {width} {tokens} {types_title(int8)}"
    return Case(f"{title} first {read}" if read else title, node, reference)


def cases() -> list[Case]:
    shapes = [(192, 197), (384, 197), (768, 197), (192, 577)]
    return [
        *(case(*shape, (int8, int8)) for shape in shapes for int8 in (False, True)),
        case(96, 15, (True, False), head=32),
        case(64, 128, (False, True), head=16),
        case(64, 21, (True, True), head=32, read=2),
        case(192, 197, (False, False), read=1),
    ]
