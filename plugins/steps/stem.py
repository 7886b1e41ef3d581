"""A 7x7 convolution of uint8 pixels with stride 2, and the pooling that follows it."""

from dataclasses import replace

import numpy as np

from tokenrt.fused import FusedNode
from tokenrt.plugins.planning import BATCH, BUSY, FULL, IDLE, Planner, Step, Tactic, View, call
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.products import STEM_TILES, Finish, Windows, convolution
from tokenrt.preprocess import Size

CHANNELS = (32, 64, 128)
POOLING = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}


def stem_layer(node: FusedNode) -> PackedLayer:
    """The one that takes the bytes themselves."""
    centre, scale = (node.constants[f"pixels.{each}"].ravel() for each in ("centre", "scale"))
    return PackedLayer.read(node, "stem").after(scale, -centre.astype(np.float64) * scale)


def stem_step(
    planner: Planner, stem: PackedLayer, images: View, size: Size, out: View, finish: Finish
) -> None:
    windows = Windows(size[0] // 2 + 3, size[1] // 2 + 3)
    blocks = planner.scratch(windows.height * windows.width, 16, stem.dtype)
    operand = planner.constant(np.tile(np.pad(stem.operand, ((0, 0), (0, 1))), 4))
    lay_out = call(
        "steps.stem_kernels:lay_out_pixels",
        (1, blocks.rows),
        {"images": images, "operand": operand, "out": blocks, "batch": BATCH},
        HEIGHT=size[0],
        WIDTH=size[1],
        ROWS=64,
    )
    planner.steps.append(Step(blocks.rows, [Tactic([lay_out])]))
    # (8, 8) taps of 4 colours, as (4, 4) taps of 2x2 blocks.
    taps = np.pad(stem.weight, ((0, 0), (0, 1), (0, 1), (0, 1))).reshape(-1, 4, 2, 4, 2, 4)
    stem = replace(stem, weight=taps.swapaxes(2, 3).reshape(-1, 4, 4, 16))
    convolution(planner, stem, blocks, out, windows, STEM_TILES, finish)


def max_pool(planner: Planner, source: View, size: Size, out: View) -> None:
    tactics = []
    for rows, loads in ((32, (IDLE[0], BUSY[1])), (32, FULL), (16, FULL)):
        pool = call(
            "steps.stem_kernels:max_pool",
            (1, out.rows),
            {"source": source, "out": out, "batch": BATCH},
            HEIGHT=size[0],
            WIDTH=size[1],
            CHANNELS=source.width,
            ROWS=rows,
        )
        tactics.append(Tactic([pool], loads))
    planner.steps.append(Step(out.rows, tactics))
