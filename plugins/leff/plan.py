"""LeFF in two steps: the expansion, and the rest. Only the second sees the class token."""

import numpy as np

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.planning import (
    IDLE,
    LOADED,
    Constant,
    Planner,
    Step,
    Tactic,
    View,
    call,
    chained,
    dividing,
    powers_of_two,
    tiles,
)
from tokenrt.plugins.steps.layers import PackedLayer, norm_of
from tokenrt.plugins.steps.norms import class_token_parameters
from tokenrt.plugins.steps.product import Epilogue, Product
from tokenrt.plugins.steps.products import linear_tactics, normalised_linear
from tokenrt.types import Size

Arguments = dict[str, View | None]
Sizes = dict[str, Constant]

# For `mix`: (most lines, most channels, warps, the loads that it suits, the only SM that it is for)
SHAPES = ((1, 64, 4, IDLE, None), (7, 64, 8, LOADED, None), (14, 32, 2, LOADED, ORIN))
ACROSS = 16  # the width of a program's strip of the grid
WIDEST_FUSED = 256  # past this, every program reading all of the weights costs more than is saved
FP16_ROUNDER = 1536  # adding it rounds, since from 1024 to 2048 FP16 holds only whole numbers


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,), epsilon = inputs, node.attributes["epsilon"]
    height, width = (int(node.attributes[f"grid_{side}"]) for side in ("height", "width"))
    expand = PackedLayer.read(node, "expand").after(*norm_of(node, "norm"))
    project = PackedLayer.read(node, "project")
    depth, patches = expand.outputs, x.lines(1, x.rows - 1)
    expanded = planner.scratch(patches.rows, depth)
    mixed = planner.scratch(patches.rows, depth, project.dtype)
    normalised_linear(planner, expand, patches, expanded, epsilon, Epilogue(gelu=True))

    taps = [*node.constants["mix.weight"].reshape(depth, 9).T, node.constants["mix.bias"]]
    arguments = {
        "source": expanded,
        "taps": planner.constant(np.array(taps, np.float16)),
        "operand": planner.constant(_operand(project)) if project.dtype == "int8" else None,
    }
    class_norm = planner.constant(norm_of(node, "class_norm"))
    epilogue = Epilogue(gelu=bool(node.attributes["last_gelu"]), residual=patches)
    projection = Product(planner, project, output.lines(1, patches.rows), epilogue)

    def mix_and_project(position: View | None = None, kept: View | None = None) -> Step:
        token, sizes = class_token_parameters(x, class_norm, epsilon, output, position, kept)
        sizes |= {"GRID_HEIGHT": height, "GRID_WIDTH": width, "DEPTH": depth, "ACROSS": ACROSS}
        mixes = _mixing_tactics(arguments | {"out": mixed} | token, sizes, (height, width), depth)
        tactics = chained(mixes, linear_tactics(projection, mixed))
        layer = {name: projection.arguments[name] for name in ("weight", "scale", "bias")}
        tactics += _fused_tactics(projection, arguments | layer | token, sizes, (height, width))
        return Step(patches.rows, tactics)

    def keep_class_token(position: View, kept: View) -> None:
        """Plan the step again, so that it also writes its row of a later ClassTokens op."""
        planner.steps[at] = mix_and_project(position, kept)

    at = len(planner.steps)
    planner.steps.append(mix_and_project())
    planner.class_token_keepers[output.buffer] = keep_class_token


def _mixing_tactics(arguments: Arguments, sizes: Sizes, grid: Size, depth: int) -> list[Tactic]:
    tactics = []
    for most_lines, most_columns, warps, loads, only_sm in SHAPES:
        bands, columns = tiles(grid[0], most_lines), dividing(depth, most_columns)
        programs = (depth // columns + 1, bands * tiles(grid[1], ACROSS))
        shape = sizes | {"LINES": tiles(grid[0], bands), "COLUMNS": columns}
        mix = call("leff.kernels:mix", programs, arguments, warps, stages=2, **shape)
        tactics.append(Tactic([mix], loads, only_sm=only_sm))
    return tactics


def _fused_tactics(
    projection: Product, arguments: Arguments, sizes: Sizes, grid: Size
) -> list[Tactic]:
    """For an Orin, where a launch costs a fifth of a narrow block's mixing and projection."""
    if projection.padded > WIDEST_FUSED:
        return []
    fused = call(
        "leff.kernels:mix_and_project",
        (tiles(grid[0], 2) * tiles(grid[1], ACROSS) + 1, 1),
        arguments,
        warps=8,
        stages=1,  # pipelining would fetch each of the three shifted reads from the L2 cache
        **sizes,
        GELU=projection.constants["GELU"],
        LINES=2,
        COLUMN_PARTS=powers_of_two(projection.padded),
        STEP=dividing(projection.depth, 128),
    )
    return [Tactic([fused], only_sm=ORIN)]


def _operand(project: PackedLayer) -> np.ndarray:
    """The gain and shift that quantise the projection's input.

    They are FP16, for `pairs_to_int8`, if both fit and the shift is whole. Otherwise they are FP32.
    """
    gain, shift = project.operand
    steps = np.rint(shift)
    fits = np.abs(steps).max() <= 512 and np.abs(gain).max() < 6e4
    if fits and np.abs(shift - steps).max() < 0.01:
        return np.array([gain, steps + FP16_ROUNDER], np.float16)
    return project.operand
