"""The stack of class tokens. A LeFF in the same plan writes its own row; any other is a launch."""

import numpy as np

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call
from tokenrt.plugins.steps.layers import norm_of
from tokenrt.plugins.steps.norms import class_token_parameters


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    positions = node.constants["positions"][0].astype(np.float32)
    for at, x in enumerate(inputs):
        position, kept = planner.constant(positions[at]), output.lines(at, 1)
        has_norm = at == len(inputs) - 1 and "norm.gain" in node.constants
        norm = planner.constant(norm_of(node, "norm")) if has_norm else None
        if not norm and (keep := planner.class_token_keepers.pop(x.buffer, None)):
            keep(position, kept)
            continue
        epsilon = node.attributes["epsilon"]
        arguments, sizes = class_token_parameters(x, norm, epsilon, None, position, kept)
        launch = call("kernels.norm:pass_class_token", (1, 1), arguments, 2, 2, **sizes)
        planner.steps.append(Step(1, [Tactic([launch])]))
