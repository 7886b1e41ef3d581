"""VT's transformer in five steps."""

from math import gcd

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call, dividing, power_of_two
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.norms import normalise
from tokenrt.plugins.steps.products import Epilogue, linear, normalised_linear, normalised_linears


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,) = inputs
    epsilon, epsilon2 = node.attributes["epsilon"], node.attributes["second_epsilon"]
    norm, second_norm = norm_of(node, "norm"), norm_of(node, "second_norm")
    layers = {role: PackedLayer.read(node, role, "key").after(*norm) for role in ("key", "query")}
    projected = normalised_linears(planner, layers, lambda _: x, epsilon, single_tactic=True)
    keys, queries = projected["key"], projected["query"]
    mixed, residual = planner.scratch(x.rows, x.width), planner.scratch(x.rows, x.width)
    columns, slots = dividing(x.width, 64), max(16, power_of_two(x.rows))
    arguments = {"source": x, "norm": planner.constant(norm), "keys": keys, "queries": queries}
    attend = call(
        "token_transformer.kernels:attend_tokens",
        (x.width // columns, 1),
        arguments | {"out": mixed},
        TOKENS=x.rows,
        SLOTS=slots,
        WIDTH=x.width,
        DEPTH=keys.width,
        KEY_ROW=keys.row,
        QUERY_ROW=queries.row,
        EPSILON=epsilon,
        COLUMNS=columns,
        STEP=dividing(gcd(x.width, keys.width), 8192 // slots),
    )
    renormalise = normalise(mixed, planner.constant(second_norm), residual, epsilon2, idle=True)
    planner.steps += [Step(x.rows, [Tactic([each])]) for each in (attend, renormalise)]
    expand = PackedLayer.read(node, "expand").after(*second_norm)
    project = PackedLayer.read(node, "project")
    hidden = planner.scratch(x.rows, expand.outputs, project.dtype)
    epilogue = Epilogue(relu=True, next_layer=project)
    if expand.dtype == "int8":
        normalised_linear(planner, expand, mixed, hidden, epsilon2, epilogue, single_tactic=True)
    else:
        linear(planner, expand, residual, hidden, epilogue, single_tactic=True)
    linear(planner, project, hidden, output, Epilogue(residual=residual), single_tactic=True)
