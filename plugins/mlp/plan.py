"""The MLP in two steps."""

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.products import Epilogue, linear, normalised_linear


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), epsilon = inputs, node.attributes["epsilon"]
    expand = PackedLayer.read(node, "expand").after(*norm_of(node, "norm"))
    project = PackedLayer.read(node, "project")
    hidden = planner.scratch(x.rows, expand.outputs, project.dtype)
    normalised_linear(planner, expand, x, hidden, epsilon, Epilogue(gelu=True, next_layer=project))
    linear(planner, project, hidden, output, Epilogue(residual=x))
