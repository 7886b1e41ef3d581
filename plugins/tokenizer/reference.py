"""The tokenizer in plain PyTorch, and the shapes that it is checked at."""

import numpy as np
from torch import Tensor

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import Case, Constants
from tokenrt.plugins.tokenizer import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    features = inputs[0].flatten(2)
    filters = constants["filters"] if constants else inputs[1]
    return (filters @ features).softmax(-1) @ features.transpose(1, 2)


def case(shape: tuple[int, int, int], tokens: int, recurrent: bool, scale: float = 1.0) -> Case:
    channels = shape[0]
    filters = np.random.default_rng(0).normal(0, 3 * channels**-0.5, (1, tokens, channels))
    node = FusedNode(
        KIND,
        {"tokens": tokens},
        [Port(shape), Port((tokens, channels))] if recurrent else [Port(shape)],
        Port((tokens, channels)),
        {} if recurrent else {"filters": filters.astype(np.float16).astype(np.float32)},
    )
    title = f"{KIND} {'x'.join(map(str, shape))} {tokens}{' recurrent' if recurrent else ''}"
    if scale > 10:
        title += " huge logits"
    return Case(title, node, reference, scale)


def cases() -> list[Case]:
    return [
        case((64, 88, 120), 8, False),
        case((512, 11, 15), 8, False),
        case((256, 14, 14), 16, True, 0.4),
        case((2048, 7, 7), 8, False),
        case((1024, 14, 14), 16, True, 0.3),
        case((64, 256, 512), 8, False),
        case((80, 37, 29), 5, False),
        case((128, 13, 23), 16, True, 100.0),
    ]
