"""Attention in three steps."""

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.steps.attention import attend_and_project, in_base_two
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.products import Epilogue, normalised_linear


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,) = inputs
    layer = in_base_two(PackedLayer.read(node, "qkv").after(*norm_of(node, "norm")), x.width)
    qkv = planner.scratch(x.rows, 3 * x.width)
    normalised_linear(planner, layer, x, qkv, node.attributes["epsilon"], Epilogue())
    queries, keys, values = (qkv.columns(at * x.width, x.width) for at in range(3))
    heads, project = int(node.attributes["heads"]), PackedLayer.read(node, "project")
    queries, residual = queries.lines(0, output.rows), x.lines(0, output.rows)
    attend_and_project(planner, (queries, keys, values), heads, project, residual, output)
