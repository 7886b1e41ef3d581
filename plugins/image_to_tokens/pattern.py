"""Finds Image-to-Tokens from its pooling, and defines it from the uint8 pixels on."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import constant_operand, is_constant, producer, sole_reader
from tokenrt.plugins.image_to_tokens import KIND
from tokenrt.plugins.matching import Match, NearMissError, next_node, require_multiple
from tokenrt.plugins.matching.linear import as_linear
from tokenrt.plugins.matching.pixels import Pixels, define_convolution, define_placed_tokens
from tokenrt.plugins.steps.stem import CHANNELS, POOLING


def match(node: gs.Node) -> Match | None:
    if node.op != "MaxPool":
        return None
    stem, patches = producer(node.inputs[0], "Conv"), next_node(node.outputs[0])
    embedded = as_linear(patches)
    joined = embedded and next_node(embedded.output)
    if not stem or not patches or not joined or joined.op != "Concat":
        return None
    if len(joined.outputs[0].shape) != 3 or stem.inputs[1].shape[1] != 3:
        return None
    first = joined.inputs[0]
    _check_layers(stem, node, patches)
    token = expanded.inputs[0] if (expanded := producer(first, "Expand")) else first
    if not is_constant(token) or not (pixels := Pixels.before(stem.inputs[0])):
        raise NearMissError(
            "its class token or its input is used in a way that has no kernel",
            "give the image to the convolution alone, and `expand` the class token",
        )
    images = pixels.images
    width, _, side, _ = patches.inputs[1].shape
    require_multiple(width, 32, "its width")
    for length in images.shape[1:3]:
        require_multiple(length, 4 * side, "a side of its image")
    output = joined.outputs[0]
    positions = np.zeros((1, *output.shape[1:]))
    if token.values.size != width:
        raise NearMissError("it has more than one class token", "use one")
    if (add := sole_reader(output, "Add")) and (operand := constant_operand(add)):
        output, positions = add.outputs[0], positions + operand[1]
    positions[0, 0] += token.values.ravel()

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = define_convolution(d, "stem", pixels.define(d), stem, 2, 3)
        y = d.node("MaxPool", "pool", y, layer=node.name, **POOLING)
        y = define_convolution(d, "patches", y, patches, side, 0)
        return Group(KIND, {}, [images]), define_placed_tokens(d, y, 1, positions)

    return Match([images], output, define)


def _check_layers(stem: gs.Node, pool: gs.Node, patches: gs.Node) -> None:
    channels = stem.inputs[1].shape[0]
    shape = (*stem.inputs[1].shape[2:], *stem.attrs.get("strides", ()), *stem.attrs.get("pads", ()))
    pools = all(list(pool.attrs.get(name, ())) == list(each) for name, each in POOLING.items())
    if shape != (7, 7, 2, 2, 3, 3, 3, 3) or channels not in CHANNELS or not pools:
        raise NearMissError(
            "its stem is not the one that has a kernel",
            "use a 7x7 convolution with stride 2 and padding 3, to 32, 64 or 128 channels, and 3x3 "
            "pooling with stride 2 and padding 1",
        )
    strides = tuple(patches.attrs.get("strides", ()))
    if patches.op != "Conv" or strides != patches.inputs[1].shape[2:]:
        raise NearMissError(
            "its patches overlap, or are not cut by a convolution",
            "use a convolution whose stride is its size",
        )
