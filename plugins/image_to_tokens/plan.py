"""Image-to-Tokens in three or four launches."""

from dataclasses import replace

import numpy as np

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, View
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.products import Epilogue, Windows, convolution
from tokenrt.plugins.steps.stem import stem_layer, stem_steps
from tokenrt.plugins.steps.tiles import PATCH_TILES

LARGEST_STORED = 2**15


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    height, width, _ = node.inputs[0].shape
    stem, patches = _within_range(stem_layer(node), PackedLayer.read(node, "patches"))
    pooled = planner.scratch(height * width // 16, stem.outputs, patches.dtype)
    stem_steps(planner, stem, inputs[0], (height, width), pooled, Epilogue(), is_pooled=True)
    windows = Windows(height // 4, width // 4, patches.weight.shape[1], lead=1)
    epilogue = Epilogue(residual=planner.constant(node.constants["positions"]))
    convolution(planner, patches, pooled, output, windows, PATCH_TILES, epilogue)


def _within_range(stem: PackedLayer, patches: PackedLayer) -> tuple[PackedLayer, PackedLayer]:
    """Rescale the stem to write the patch layer's operand. A positive gain commutes with pooling.

    At FP16, a channel that some image could overflow is scaled down, and its patch weights up.
    """
    if patches.dtype == "int8":
        return _as_fp16(stem.scaled(patches.gain)), patches
    reach = np.maximum(np.abs(stem.shift), np.abs(255 * stem.gain + stem.shift))
    reach = np.minimum(reach, 128) if stem.dtype == "int8" else reach
    sums = (np.abs(stem.weight.astype(np.float64)) @ reach).sum((1, 2))
    bound = sums * (1 if stem.scale is None else stem.scale) + np.abs(stem.bias)
    excess = 2 ** np.ceil(np.log2(np.maximum(bound / LARGEST_STORED, 1)))
    if excess.max() > 1:
        stem, patches = stem.scaled(1 / excess), replace(patches, weight=patches.weight * excess)
    return _as_fp16(stem), _as_fp16(patches)


def _as_fp16(layer: PackedLayer) -> PackedLayer:
    """Convert wider weights to FP16, moving each output's power of two into the layer's scale."""
    if layer.weight.dtype in (np.int8, np.float16):
        return layer
    size = 2.0 ** np.frexp(np.abs(layer.weight).max((1, 2, 3)))[1]
    scale = size * (1 if layer.scale is None else layer.scale)
    return replace(layer, weight=(layer.weight.T / size).T.astype(np.float16), scale=scale)
