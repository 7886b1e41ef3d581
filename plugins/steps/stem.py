"""A 7x7 convolution of uint8 pixels with stride 2, and the pooling that follows it."""

from dataclasses import replace

import numpy as np

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import (
    BATCH,
    BUSY,
    FULL,
    IDLE,
    Planner,
    Step,
    Tactic,
    View,
    call,
    chained,
)
from tokenrt.plugins.steps import jetson
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.product import Epilogue, Product, Windows
from tokenrt.plugins.steps.tiles import STEM_TILES
from tokenrt.types import Size

CHANNELS = (32, 64, 128)
POOLING = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}


def stem_layer(node: FusedNode) -> PackedLayer:
    """The stem with the pixel normalisation folded in, so that it reads raw uint8 pixels."""
    centre, scale = (node.constants[f"pixels.{each}"].ravel() for each in ("centre", "scale"))
    return PackedLayer.read(node, "stem").after(scale, -centre.astype(np.float64) * scale)


def stem_steps(
    planner: Planner,
    stem: PackedLayer,
    images: View,
    size: Size,
    out: View,
    epilogue: Epilogue,
    is_pooled: bool,
) -> None:
    windows = Windows(size[0] // 2 + 3, size[1] // 2 + 3)
    blocks = planner.scratch(windows.height * windows.width, 16, stem.dtype)
    operand = planner.constant(np.pad(stem.operand, ((0, 0), (0, 1))))
    lay_out = call(
        "kernels.stem:lay_out_pixels",
        (1, blocks.rows),
        {"images": images, "operand": operand, "out": blocks, "batch": BATCH},
        HEIGHT=size[0],
        WIDTH=size[1],
        ROWS=128,
    )
    planner.steps.append(Step(blocks.rows, [Tactic([lay_out])]))
    # Pad the filters to 8x8 taps of 4 colours, then regroup them as 4x4 taps of 2x2 blocks.
    taps = np.pad(stem.weight, ((0, 0), (0, 1), (0, 1), (0, 1))).reshape(-1, 4, 2, 4, 2, 4)
    stem = replace(stem, weight=taps.swapaxes(2, 3).reshape(-1, 4, 4, 16))
    features = planner.scratch(4 * out.rows, out.width, out.dtype) if is_pooled else out
    product = Product(planner, stem, features, epilogue)
    tactics = [product.looped(blocks, tile, windows) for tile in STEM_TILES]
    if is_pooled:
        map_size = size[0] // 2, size[1] // 2
        # The step's load counts pooled rows, which are a quarter of the map's.
        tactics = [replace(t, loads=(t.loads[0] / 4, t.loads[1] / 4)) for t in tactics]
        tactics = chained(tactics, _pooling_tactics(features, map_size, out))
        tactics += jetson.pooled_stem(product, blocks, map_size, out)
    planner.steps.append(Step(out.rows, tactics))


def max_pool(planner: Planner, source: View, size: Size, out: View) -> None:
    planner.steps.append(Step(out.rows, _pooling_tactics(source, size, out)))


def _pooling_tactics(source: View, size: Size, out: View) -> list[Tactic]:
    tactics = []
    for rows, loads in ((32, (IDLE[0], BUSY[1])), (32, FULL), (16, FULL)):
        pool = call(
            "kernels.stem:max_pool",
            (1, out.rows),
            {"source": source, "out": out, "batch": BATCH},
            HEIGHT=size[0],
            WIDTH=size[1],
            CHANNELS=source.width,
            ROWS=rows,
        )
        tactics.append(Tactic([pool], loads))
    return tactics
