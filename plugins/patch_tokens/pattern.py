"""Finds a patch embedding from its convolution, and defines it from the uint8 pixels on."""

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import constant_operand, is_constant, producer, sole_reader
from tokenrt.plugins.matching import Match, NearMissError, next_node, require_multiple
from tokenrt.plugins.matching.pixels import Pixels, define_convolution, define_placed_tokens
from tokenrt.plugins.patch_tokens import KIND


def match(node: gs.Node) -> Match | None:
    if node.op != "Conv" or not all(map(is_constant, node.inputs[1:])):
        return None
    width, colours, *kernel = node.inputs[1].shape
    is_tiled = list(node.attrs.get("strides", ())) == kernel and not any(node.attrs.get("pads", ()))
    after = next_node(node.outputs[0])
    if colours != 3 or not is_tiled or not after or len(after.outputs[0].shape) != 3:
        return None
    if not (placed := _placed(after, width)):
        return None
    output, lead, positions = placed
    if not (pixels := Pixels.before(node.inputs[0])):
        raise NearMissError(
            "its input is used in a way that has no kernel",
            "give the image to the convolution alone",
        )
    if kernel[0] != kernel[1]:
        raise NearMissError("its patches are not square", "make them so")
    require_multiple(width, 32, "its width")

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = define_convolution(d, "stem", pixels.define(d), node, kernel[0], 0)
        return Group(KIND, {}, [pixels.images]), define_placed_tokens(d, y, lead, positions)

    return Match([pixels.images], output, define)


def _placed(node: gs.Node, width: int) -> tuple[gs.Tensor, int, np.ndarray] | None:
    """Follows the patches' tokens through added positions and leading tokens, in either order.

    Returns the last tensor, the number of leading tokens, and all that is added to the tokens.
    """
    output, lead, added, step = None, 0, np.zeros((1, 1, width)), node
    while step:
        if step.op == "Add" and (operand := constant_operand(step)):
            added = added + operand[1]
        elif step.op == "Concat":
            learned = [_learned_tokens(each).reshape(1, -1, width) for each in step.inputs[:-1]]
            added = np.broadcast_to(added, (1, step.inputs[-1].shape[1], width))
            lead += sum(each.shape[1] for each in learned)
            added = np.concatenate([*learned, added], 1)
        else:
            break
        output = step.outputs[0]
        step = sole_reader(output, "Add", "Concat")
    if output is None:
        return None
    return output, lead, np.broadcast_to(added, (1, *output.shape[1:]))


def _learned_tokens(tensor: gs.Tensor) -> np.ndarray:
    tensor = repeat.inputs[0] if (repeat := producer(tensor, "Expand", "Tile")) else tensor
    if not is_constant(tensor):
        raise NearMissError(
            "it joins the patches to something that is not a learned token",
            "put the learned tokens first, and `expand` them",
        )
    return np.asarray(tensor.values[:1])
