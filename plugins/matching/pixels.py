"""What the ops that start at the uint8 pixels have in common."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from tokenrt.graphs.groups import Definition
from tokenrt.graphs.nodes import integers, is_constant, producer


@dataclass(frozen=True)
class Pixels:
    """The network's first tensor: `(images - centre) * scale`, with its channels first."""

    images: gs.Tensor
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def before(cls, tensor: gs.Tensor) -> "Pixels | None":
        nodes = []
        for op in ("Mul", "Sub", "Transpose", "Cast"):
            if not (node := producer(tensor, op)):
                return None
            nodes.append(node)
            tensor = node.inputs[0]
        scale, centre = (node.inputs[1] for node in nodes[:2])
        if tensor.dtype != np.uint8 or not is_constant(scale) or not is_constant(centre):
            return None
        return cls(tensor, centre.values, scale.values)

    def define(self, d: Definition) -> gs.Variable:
        y = d.node("Cast", "float", self.images, to=TensorProto.FLOAT)
        y = d.node("Transpose", "channels_first", y, perm=[0, 3, 1, 2])
        y = d.node("Sub", "centred", y, d.constant("pixels.centre", self.centre))
        return d.node("Mul", "scaled", y, d.constant("pixels.scale", self.scale))


def define_convolution(
    d: Definition, role: str, x: gs.Tensor, conv: gs.Node, stride: int, pad: int
) -> gs.Variable:
    weight = conv.inputs[1].values
    bias = conv.inputs[2].values if len(conv.inputs) > 2 else np.zeros(len(weight))
    constants = d.constant(f"{role}.weight", weight), d.constant(f"{role}.bias", bias)
    shape = {"kernel_shape": weight.shape[2:], "strides": [stride] * 2, "pads": [pad] * 4}
    return d.node("Conv", role, x, *constants, layer=conv.name, **shape)


def define_placed_tokens(
    d: Definition, patches: gs.Tensor, lead: int, positions: np.ndarray
) -> gs.Variable:
    """A map as tokens. The `lead` learned tokens are zeros, with their values in `positions`."""
    y = d.node("Reshape", "flat", patches, integers(0, 0, -1))
    y = d.node("Transpose", "to_tokens", y, perm=[0, 2, 1])
    if lead:
        y = d.node("Pad", "class_token", y, integers(0, lead, 0, 0, 0, 0))
    return d.node("Add", "placed", y, d.constant("positions", positions))
