"""A head in one step for each token that it reads, and one or two more for a mean."""

import numpy as np

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, Step, Tactic, View, tiles
from tokenrt.plugins.standard.mean import average_rows
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.norms import normalise
from tokenrt.plugins.steps.products import Epilogue, linear, normalised_linear


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), residual = inputs, None
    if "first1" in node.attributes:  # the second head's logits are added to the first's
        # A residual is read in whole tiles of columns.
        residual = planner.scratch(1, tiles(output.width, 32) * 32)
        _head(planner, node, 1, x, residual, Epilogue())
    _head(planner, node, 0, x, output, Epilogue(residual=residual))


def _head(
    planner: Planner, node: FusedNode, at: int, x: View, out: View, epilogue: Epilogue
) -> None:
    layer = PackedLayer.read(node, f"head{at}").after(*norm_of(node, f"norm{at}"))
    tokens = x.lines(int(node.attributes[f"first{at}"]), int(node.attributes["count"]))
    epsilon = node.attributes["epsilon"]
    if node.attributes["is_norm_first"]:  # its gain and shift can wait until after the mean
        plain = planner.constant(np.array([np.ones(x.width), np.zeros(x.width)], np.float32))
        normalised, mean = (
            planner.scratch(tokens.rows, x.width),
            planner.scratch(1, x.width, layer.dtype),
        )
        launch = normalise(tokens, plain, normalised, epsilon, idle=False)
        planner.steps.append(Step(tokens.rows, [Tactic([launch])]))
        average_rows(planner, normalised, mean, planner.constant(layer.operand))
        linear(planner, layer, mean, out, epilogue)
        return
    if tokens.rows > 1:
        mean = planner.scratch(1, x.width)
        average_rows(planner, tokens, mean)
        tokens = mean
    normalised_linear(planner, layer, tokens, out, epsilon, epilogue)
