"""LeFF in three steps. Only the second sees the class token."""

import numpy as np

from tokenrt.fused import FusedNode
from tokenrt.plugins.planning import (
    IDLE,
    LOADED,
    Planner,
    Step,
    Tactic,
    View,
    call,
    dividing,
    tiles,
)
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.norms import class_token_parameters
from tokenrt.plugins.steps.products import Finish, linear, normalised_linear

SHAPES = ((1, 4, IDLE), (7, 8, LOADED))  # (lines, warps, what it suits)
ACROSS = 16
ROUNDER = 1536  # from 1024 to 2048, FP16 holds the whole numbers and nothing else


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), epsilon = inputs, node.attributes["epsilon"]
    height, width = (int(node.attributes[f"grid_{side}"]) for side in ("height", "width"))
    expand = PackedLayer.read(node, "expand").after(*norm_of(node, "norm"))
    project, depth, patches = (
        PackedLayer.read(node, "project"),
        expand.outputs,
        x.lines(1, x.rows - 1),
    )
    expanded = planner.scratch(patches.rows, depth)
    mixed = planner.scratch(patches.rows, depth, project.dtype)
    normalised_linear(planner, expand, patches, expanded, epsilon, Finish(gelu=True))

    taps = [*node.constants["mix.weight"].reshape(depth, 9).T, node.constants["mix.bias"]]
    arguments = {
        "source": expanded,
        "taps": planner.constant(np.array(taps, np.float16)),
        "operand": planner.constant(_operand(project)) if project.dtype == "int8" else None,
        "out": mixed,
    }
    class_norm, columns = planner.constant(norm_of(node, "class_norm")), dividing(depth, 64)

    def mix(position: View | None = None, kept: View | None = None) -> Step:
        token, sizes = class_token_parameters(x, class_norm, epsilon, output, position, kept)
        sizes |= {"GRID_HEIGHT": height, "GRID_WIDTH": width, "DEPTH": depth}
        sizes |= {"ACROSS": ACROSS, "COLUMNS": columns}
        tactics = []
        for most, warps, loads in SHAPES:
            strips = tiles(height, most)
            grid = (depth // columns + 1, strips * tiles(width, ACROSS))
            shape = sizes | {"LINES": tiles(height, strips)}
            mixing = call("leff.kernels:mix", grid, arguments | token, warps, 2, **shape)
            tactics.append(Tactic([mixing], loads))
        return Step(patches.rows, tactics)

    def keep_class_token(position: View, kept: View) -> None:
        planner.steps[at] = mix(position, kept)

    at = len(planner.steps)
    planner.steps.append(mix())
    planner.class_token_keepers[output.buffer] = keep_class_token
    last_gelu = bool(node.attributes["last_gelu"])
    linear(planner, project, mixed, output.lines(1, patches.rows), Finish(last_gelu, patches))


def _operand(project: PackedLayer) -> np.ndarray:
    """FP16, for the quick rounding, if it holds the gain and a shift of whole steps; else FP32."""
    gain, shift = project.operand
    steps = np.rint(shift)
    fits = np.abs(steps).max() <= 512 and np.abs(gain).max() < 6e4
    if fits and np.abs(shift - steps).max() < 0.01:
        return np.array([gain, steps + ROUNDER], np.float16)
    return project.operand
