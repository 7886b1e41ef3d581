"""The projector in plain PyTorch, and the shapes that it is checked at."""

from torch import Tensor

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.cases import Case, Constants
from tokenrt.plugins.projector import KIND


def reference(node: FusedNode, constants: Constants, inputs: list[Tensor]) -> Tensor:
    features, keys, values, *bias = inputs
    logits = features.flatten(2).transpose(1, 2) @ keys.transpose(1, 2)
    if bias:
        logits = logits + bias[0].transpose(1, 2)
    return features + (logits.softmax(-1) @ values).transpose(1, 2).unflatten(2, features.shape[2:])


def case(shape: tuple[int, int, int], tokens: int, scale: float, bias: bool = False) -> Case:
    inputs = [shape, (tokens, shape[0]), (tokens, shape[0]), *([(tokens, 1)] if bias else [])]
    node = FusedNode(KIND, {}, list(map(Port, inputs)), Port(shape), {})
    title = f"{KIND} {'x'.join(map(str, shape))} {tokens}{' huge logits' if scale > 10 else ''}"
    return Case(title, node, reference, scale)


def cases() -> list[Case]:
    return [
        case((64, 88, 120), 8, 0.5),
        case((512, 11, 15), 8, 0.3),
        case((256, 14, 14), 16, 0.4),
        case((2048, 7, 7), 8, 0.2),
        case((1024, 14, 14), 16, 0.3),
        case((64, 256, 512), 8, 0.5),
        case((80, 37, 29), 5, 0.5, bias=True),
        case((128, 13, 23), 16, 100.0),
    ]
