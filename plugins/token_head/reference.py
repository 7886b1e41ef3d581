"""The head in plain PyTorch, and the shapes that it is checked at."""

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
from tokenrt.plugins.token_head import KIND

# (the first token of each head, how many it reads, whether the LayerNorm comes first)
FORMS = {
    "token": ((0,), 1, False),
    "distilled": ((0, 1), 1, False),
    "mean": ((1,), 70, False),
    "norm-mean": ((1,), 70, True),
}


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    settings = node.attributes

    def head(at: int) -> Tensor:
        tokens = inputs[0][:, int(settings[f"first{at}"]) :][:, : int(settings["count"])]
        if not settings["is_norm_first"]:
            tokens = tokens.mean(1, keepdim=True)
        pooled = norm(tokens, constants, f"norm{at}", settings["epsilon"]).mean(1)
        return linear(pooled, constants, f"head{at}")

    return head(0) + head(1) if "first1" in settings else head(0)


def case(form: str, width: int, classes: int, int8: bool) -> Case:
    random, (firsts, count, is_norm_first) = np.random.default_rng(width), FORMS[form]
    attributes = {"count": count, "is_norm_first": int(is_norm_first), "epsilon": 1e-6}
    constants: dict[str, np.ndarray] = {}
    for at, first in enumerate(firsts):
        attributes[f"first{at}"] = first
        constants |= random_norm(f"norm{at}", width, random)
        constants |= random_layer(f"head{at}", (width, classes), int8, random)
    tokens = Port((max(firsts) + count, width))
    node = FusedNode(KIND, attributes, [tokens], Port((classes,)), constants)
    return Case(f"{KIND} {form} {width} {classes} {types_title([int8])}", node, reference)


def cases() -> list[Case]:
    return [
        *(case(form, 96, 45, int8) for form in FORMS for int8 in (False, True)),
        case("distilled", 768, 1000, False),
    ]
