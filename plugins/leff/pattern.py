"""Finds LeFF from its depth-wise convolution, and defines it in standard ops."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import LAYOUT_OPS, epsilon_of, integers, is_constant, producer, source
from tokenrt.plugins.leff import KIND
from tokenrt.plugins.matching import (
    PICKS,
    Match,
    NearMissError,
    define_norm,
    define_tokens,
    expect,
    expect_norm,
    expect_residual,
    next_node,
    require_multiple,
)
from tokenrt.plugins.matching.linear import as_linear, expect_linear, linear_before


def match(node: gs.Node) -> Match | None:
    if node.op != "Conv" or node.attrs.get("group", 1) == 1 or not is_constant(node.inputs[1]):
        return None
    mix, before = as_linear(node), producer(source(node.inputs[0]))
    first = before and before.inputs and linear_before(before.inputs[0])
    if not mix or not first or node.inputs[1].shape[1] != 1:
        return None
    expand, normalised = first[0], source(first[1], LAYOUT_OPS | PICKS)
    if len(normalised.shape) != 3:  # a map, not tokens, as in a MobileNet's block
        return None
    _, depth, grid_height, grid_width = node.inputs[0].shape
    is_3x3 = tuple(node.inputs[1].shape) == (depth, 1, 3, 3)
    if not is_3x3 or node.outputs[0].shape != node.inputs[0].shape:
        raise NearMissError(
            "its depth-wise convolution is not 3x3 with stride and padding 1", "make it so"
        )
    require_multiple(depth, 32, "its hidden width")
    expect(before, "Gelu", "its first activation")
    norm = expect_norm(normalised, "what comes before it")
    activation = expect(next_node(mix.output), "Gelu", "its second activation")
    project = expect_linear(next_node(activation.outputs[0]), "what follows its second GELU")
    after = next_node(project.output)
    last_gelu = after is not None and after.op == "Gelu"
    if last_gelu:
        after = next_node(expect(after, "Gelu", "its last activation").outputs[0])
    x, output, adds_class_norm = _block_ends(norm, after)
    patches = grid_height * grid_width
    if x.shape[1] != 1 + patches:
        raise NearMissError(f"it has {x.shape[1] - patches} class tokens", "use one")

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        token = define_tokens(d, "class_token", x, 0)
        y = define_tokens(d, "patches", x, 1, patches)
        y = d.node("Gelu", "gelu1", expand.define(d, "expand", define_norm(d, "norm", y, norm)))
        y = d.node("Reshape", "to_grid", y, integers(0, grid_height, grid_width, depth))
        y = d.node("Transpose", "channels_first", y, perm=[0, 3, 1, 2])
        taps = d.constant("mix.weight", mix.weight.T.reshape(depth, 1, 3, 3))
        bias = d.constant("mix.bias", mix.bias)
        y = d.node("Conv", "mix", y, taps, bias, layer=mix.name, group=depth, pads=[1] * 4)
        y = d.node("Transpose", "channels_last", d.node("Gelu", "gelu2", y), perm=[0, 2, 3, 1])
        y = d.node("Reshape", "to_tokens", y, integers(0, patches, depth))
        y = project.define(d, "project", y)
        y = d.node("Gelu", "gelu3", y) if last_gelu else y
        class_update = define_norm(d, "class_norm", token, norm, times=adds_class_norm)
        y = d.node("Concat", "join", class_update, y, axis=1)
        attributes = {"grid_height": grid_height, "grid_width": grid_width}
        attributes |= {"epsilon": epsilon_of(norm), "last_gelu": int(last_gelu)}
        return Group(KIND, attributes, [x]), d.node("Add", "residual", x, y)

    return Match([x], output, define)


def _block_ends(norm: gs.Node, after: gs.Node | None) -> tuple[gs.Tensor, gs.Tensor, bool]:
    """The block's input and output, and whether the class token has its LayerNorm added to it.

    The paper's code adds it. Other code splits the class token off first, and rejoins it unchanged.
    """
    x, where = source(norm.inputs[0], PICKS), "what rejoins the class token"
    if after is not None and after.op == "Add":  # the patches' own residual
        return x, expect(next_node(after.outputs[0]), "Concat", where).outputs[0], False
    joined = after if after is not None and after.op == "Pad" else expect(after, "Concat", where)
    return x, expect_residual(joined.outputs[0], x), joined.op == "Concat"
