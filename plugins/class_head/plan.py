"""The last MLP and the head, in three steps."""

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.mlp.plan import plan as plan_mlp
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.products import Epilogue, normalised_linear


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    token = planner.scratch(1, inputs[0].width)
    plan_mlp(planner, node, inputs, token)
    head = PackedLayer.read(node, "head").after(*norm_of(node, "last_norm"))
    normalised_linear(planner, head, token, output, node.attributes["last_epsilon"], Epilogue())
