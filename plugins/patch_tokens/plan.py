"""The patch embedding in two steps: each patch becomes a row, and the rows are one product."""

from dataclasses import replace

import numpy as np

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import BATCH, Planner, Step, Tactic, View, call, tiles
from tokenrt.plugins.steps.products import Epilogue, Windows, convolution
from tokenrt.plugins.steps.stem import stem_layer
from tokenrt.plugins.steps.tiles import PATCH_TILES

COLUMNS = 64  # of a row, for one program. Rows are padded to a multiple of it


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (height, width, _), layer = node.inputs[0].shape, stem_layer(node)
    side = layer.weight.shape[1]
    patches, length = (height // side) * (width // side), 3 * side * side
    padding = ((0, 0), (0, -length % COLUMNS))
    rows = planner.scratch(patches, tiles(length, COLUMNS) * COLUMNS, layer.dtype)
    operand = planner.constant(np.pad(np.tile(layer.operand, side * side), padding))
    lay_out = call(
        "patch_tokens.kernels:lay_out_patches",
        (rows.width // COLUMNS, patches),
        {"images": inputs[0], "operand": operand, "out": rows, "batch": BATCH},
        HEIGHT=height,
        WIDTH=width,
        SIDE=side,
        LENGTH=rows.width,
        ROWS=32,
        COLUMNS=COLUMNS,
    )
    planner.steps.append(Step(patches, [Tactic([lay_out])]))
    flat = replace(layer, weight=np.pad(layer.weight.reshape(-1, length), padding))
    windows = Windows(1, patches, lead=output.rows - patches)
    epilogue = Epilogue(residual=planner.constant(node.constants["positions"]))
    convolution(planner, flat, rows, output, windows, PATCH_TILES, epilogue)
