"""Attention for one query."""

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.steps.attention import attend_and_project, in_base_two
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.products import normalised_linears


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), asker = inputs, int(node.attributes["asker"])
    layers = {
        role: PackedLayer.read(node, role, shares_with="key").after(*norm_of(node, "norm"))
        for role in ("query", "key", "value")
    }
    layers["query"] = in_base_two(layers["query"], x.width)
    projected = normalised_linears(
        planner,
        layers,
        lambda roles: x.lines(asker, 1) if roles == ["query"] else x,
        node.attributes["epsilon"],
    )
    query = projected["query"].lines(asker if projected["query"].rows > 1 else 0, 1)
    heads, project = int(node.attributes["heads"]), PackedLayer.read(node, "project")
    qkv = query, projected["key"], projected["value"]
    attend_and_project(planner, qkv, heads, project, x.lines(asker, 1), output)
