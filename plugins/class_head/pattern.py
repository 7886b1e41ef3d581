"""Finds one token's MLP with the head after it, from its GELU, and defines them."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, integers, producer
from tokenrt.plugins.class_head import KIND
from tokenrt.plugins.matching import (
    Match,
    NearMissError,
    define_norm,
    expect,
    expect_norm,
    expect_residual,
    next_node,
    require_multiple,
)
from tokenrt.plugins.matching.linear import expect_linear, linear_before


def match(node: gs.Node) -> Match | None:
    if node.op != "Gelu" or list(node.inputs[0].shape[1:-1]) != [1]:
        return None
    first = linear_before(node.inputs[0])
    if not first or not producer(first[1], "LayerNormalization"):
        return None
    expand, norm = first[0], expect_norm(first[1], "what comes before it")
    x, activation = norm.inputs[0], expect(node, "Gelu", "its activation")
    require_multiple(len(expand.bias), 32, "its hidden width")
    project = expect_linear(next_node(activation.outputs[0]), "what follows its GELU")
    after = next_node(expect_residual(project.output, x))
    last_norm = expect(after, "LayerNormalization", "what follows its MLP")
    head = expect_linear(next_node(last_norm.outputs[0]), "what follows its last LayerNorm")
    if len(head.output.shape) != 2:
        raise NearMissError(
            "its last layer does not give (batch, classes)", "flatten the token before it"
        )

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = d.node("Gelu", "gelu", expand.define(d, "expand", define_norm(d, "norm", x, norm)))
        y = d.node("Add", "residual", x, project.define(d, "project", y))
        y = d.node("Reshape", "flat", define_norm(d, "last_norm", y, last_norm), integers(0, -1))
        attributes = {"epsilon": epsilon_of(norm), "last_epsilon": epsilon_of(last_norm)}
        return Group(KIND, attributes, [x]), head.define(d, "head", y)

    return Match([x], head.output, define)
