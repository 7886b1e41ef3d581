"""Finds a transformer's MLP from its activation, and defines it."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import epsilon_of, is_among, producer, source
from tokenrt.plugins.matching import (
    Match,
    NearMissError,
    define_norm,
    expect_norm,
    next_node,
    require_multiple,
)
from tokenrt.plugins.matching.linear import as_pointwise, linear_before
from tokenrt.plugins.mlp import KIND


def match(node: gs.Node) -> Match | None:
    if node.op not in ("Gelu", "Relu"):
        return None
    if not (first := linear_before(node.inputs[0])):
        _explain_mix_ffn(node)
        return None
    expand, normalised = first[0], source(first[1])
    project = as_pointwise(next_node(node.outputs[0]))
    found, add = producer(normalised, "LayerNormalization"), project and next_node(project.output)
    if not (
        found and project and add and add.op == "Add" and is_among(found.inputs[0], add.inputs)
    ):
        return None
    if node.op != "Gelu":
        raise NearMissError(f"its activation is {node.op}, not Gelu", "use Gelu there")
    norm = expect_norm(normalised, "what comes before it")
    require_multiple(len(expand.bias), 32, "its hidden width")
    x = norm.inputs[0]

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        y = expand.define(d, "expand", define_norm(d, "norm", x, norm))
        y = d.node("Gelu", "gelu", y, **node.attrs)  # the kernels' one GELU is near both kinds
        y = d.node("Add", "residual", x, project.define(d, "project", y))
        return Group(KIND, {"epsilon": epsilon_of(norm)}, [x]), y

    return Match([x], add.outputs[0], define)


def _explain_mix_ffn(activation: gs.Node) -> None:
    """Raises if this is SegFormer's MLP, which neither this op nor LeFF covers."""
    mix = producer(source(activation.inputs[0]), "Conv")
    first = mix and mix.attrs.get("group", 1) > 1 and linear_before(mix.inputs[0])
    if first and producer(source(first[1]), "LayerNormalization"):
        raise NearMissError(
            "it has a depth-wise convolution before its activation, as in a Mix-FFN",
            "remove that, or write it as CeiT's LeFF",
        )
