"""Finds Image-to-Tokens from its pooling, and defines it from the uint8 pixels on."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import constant_operand, integers, is_constant, producer, sole_reader
from tokenrt.plugins.image_to_tokens import KIND
from tokenrt.plugins.matching import Match, NearMissError, as_linear, next_node
from tokenrt.plugins.steps.stem import CHANNELS, POOLING


def match(node: gs.Node) -> Match | None:
    if node.op != "MaxPool":
        return None
    stem, patches = producer(node.inputs[0], "Conv"), sole_reader(node.outputs[0], "Conv")
    if not stem or not patches:
        return None
    joined = next_node(patches.outputs[0])
    if not joined or joined.op != "Concat" or not (pixels := _pixels(stem.inputs[0])):
        return None
    first = joined.inputs[0]
    token = expanded.inputs[0] if (expanded := producer(first, "Expand")) else first
    layers = as_linear(stem), as_linear(patches)
    if not is_constant(token) or not all(layers) or len(joined.outputs[0].shape) != 3:
        return None
    images, centre, scale = pixels
    width, channels, side, _ = patches.inputs[1].shape
    if tuple(stem.inputs[1].shape) != (channels, 3, 7, 7) or channels not in CHANNELS:
        raise NearMissError("its first convolution is not 7x7, to 32, 64 or 128 channels")
    if any(length % (4 * side) for length in images.shape[1:3]) or width % 32:
        raise NearMissError("its patches do not tile the image, in a multiple of 32 channels")
    output = joined.outputs[0]
    positions = np.zeros((1, *output.shape[1:]))
    if token.values.size != width:
        raise NearMissError("it has more than one class token")
    if (add := sole_reader(output, "Add")) and (operand := constant_operand(add)):
        output, positions = add.outputs[0], positions + operand[1]
    positions[0, 0] += token.values.ravel()

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        def convolve(role: str, x: gs.Tensor, conv: gs.Node, stride: int, pad: int) -> gs.Variable:
            weight = conv.inputs[1].values
            bias = conv.inputs[2].values if len(conv.inputs) > 2 else np.zeros(len(weight))
            constants = d.constant(f"{role}.weight", weight), d.constant(f"{role}.bias", bias)
            shape = {"kernel_shape": weight.shape[2:], "strides": [stride] * 2, "pads": [pad] * 4}
            return d.node("Conv", role, x, *constants, layer=conv.name, **shape)

        y = d.node("Cast", "float", images, to=TensorProto.FLOAT)
        y = d.node("Transpose", "channels_first", y, perm=[0, 3, 1, 2])
        y = d.node("Sub", "centred", y, d.constant("pixels.centre", centre))
        y = d.node("Mul", "scaled", y, d.constant("pixels.scale", scale))
        y = d.node("MaxPool", "pool", convolve("stem", y, stem, 2, 3), layer=node.name, **POOLING)
        y = d.node("Reshape", "flat", convolve("patches", y, patches, side, 0), integers(0, 0, -1))
        y = d.node("Transpose", "to_tokens", y, perm=[0, 2, 1])
        # The class token is a row of zeros, and its position holds the rest.
        y = d.node("Pad", "class_token", y, integers(0, 1, 0, 0, 0, 0))
        y = d.node("Add", "placed", y, d.constant("positions", positions))
        return Group(KIND, {}, [images]), y

    return Match([images], output, define)


def _pixels(tensor: gs.Tensor) -> tuple[gs.Tensor, np.ndarray, np.ndarray] | None:
    """The uint8 images, centre and scale that `(images - centre) * scale` is made from."""
    nodes = []
    for op in ("Mul", "Sub", "Transpose", "Cast"):
        if not (node := producer(tensor, op)):
            return None
        nodes.append(node)
        tensor = node.inputs[0]
    scale, centre = (node.inputs[1] for node in nodes[:2])
    if tensor.dtype != np.uint8 or not is_constant(scale) or not is_constant(centre):
        return None
    return tensor, centre.values, scale.values
