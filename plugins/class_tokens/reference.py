"""The stack of class tokens in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
import torch
from torch import Tensor

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import Case, Constants, norm, random_norm
from tokenrt.plugins.class_tokens import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    *tokens, last = (x[:, :1] for x in inputs)
    if "norm.gain" in constants:
        last = last + norm(last, constants, "norm", node.attributes["epsilon"])
    return torch.cat([*tokens, last], 1) + constants["positions"]


def case(width: int, blocks: int, with_norm: bool = True) -> Case:
    random = np.random.default_rng(width)
    positions = random.normal(0, 1, (1, blocks, width)).astype(np.float16)
    constants = {"positions": positions} | (random_norm("norm", width, random) if with_norm else {})
    inputs = [*[Port((7, width))] * (blocks - 1), Port((1 if with_norm else 7, width))]
    node = FusedNode(KIND, {"epsilon": 1e-6}, inputs, Port((blocks, width)), constants)
    return Case(f"{KIND} {width} {blocks}{'' if with_norm else ' no norm'}", node, reference)


def cases() -> list[Case]:
    return [case(192, 12), case(384, 3), case(768, 3), case(192, 3, with_norm=False)]
