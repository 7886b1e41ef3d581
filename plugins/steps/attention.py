"""Attention from its queries, keys and values to the residual add."""

from dataclasses import replace
from math import e, log2
from typing import Any

import numpy as np

from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.planning import (
    ANY,
    BUSY,
    FULL,
    IDLE,
    Loads,
    Planner,
    Step,
    Tactic,
    View,
    call,
    power_of_two,
    powers_of_two,
    tiles,
)
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.products import FEW_ROWS, Epilogue, linear

# (queries, keys, stages, loads)
SHAPES = ((64, 128, 3, IDLE), (64, 64, 2, BUSY), (128, 64, 2, BUSY), (128, 32, 3, FULL))
MOST_HELD_KEYS = 224  # the most keys whose logits fit in registers


def in_base_two(layer: PackedLayer, queries: int) -> PackedLayer:
    """Multiplies the layer's first `queries` outputs by log2(e), since the kernels use exp2."""
    gain = np.where(np.arange(layer.outputs) < queries, log2(e), 1)
    return layer.scaled(gain).with_scale_in_weights()


def attend_and_project(
    planner: Planner,
    qkv: tuple[View, View, View],
    heads: int,
    project: PackedLayer,
    residual: View,
    out: View,
) -> None:
    queries, keys, values = qkv
    mixed = planner.scratch(queries.rows, queries.width, project.dtype)
    head = keys.width // heads
    operand = planner.constant(project.operand) if project.dtype == "int8" else None

    def tactic(kernel: str, loads: Loads, warps: int, stages: int, **shape: Any) -> Tactic:
        attend = call(
            f"kernels.attention:{kernel}",
            (tiles(queries.rows, shape["ROWS"]), heads),
            {"queries": queries, "keys": keys, "values": values, "operand": operand, "out": mixed},
            warps,
            stages,
            ASKING=queries.rows,
            TOKENS=keys.rows,
            WIDTH=keys.width,
            HEAD=head,
            QUERY_IMAGE=queries.image,
            QUERY_ROW=queries.row,
            KEY_ROW=keys.row,
            VALUE_ROW=values.row,
            **shape,
        )
        return Tactic([attend], loads)

    def looped(rows: int, block: int, stages: int, loads: Loads) -> Tactic:
        tail = max(16, power_of_two((keys.rows - 1) % block + 1))
        return tactic("attend", loads, 4, stages, ROWS=rows, KEYS=block, TAIL=tail)

    tactics = [looped(*each) for each in SHAPES]
    if queries.rows <= FEW_ROWS:
        tactics = [looped(64, 64, 2, ANY)]
    # Only this shape is used: with 4 warps, `attend_once` faulted on the GPU under Triton 3.6.
    if head == 64 and 128 < keys.rows <= 256:
        tactics.insert(0, tactic("attend_once", IDLE, 8, 2, ROWS=16, KEYS=256))
    if keys.rows <= MOST_HELD_KEYS:
        rows = min(128, max(16, power_of_two(queries.rows)))
        parts = powers_of_two(tiles(keys.rows, 16) * 16)
        whole = tactic("attend_in_parts", ANY, rows // 16, 1, ROWS=rows, KEY_PARTS=parts)
        tactics.append(replace(whole, only_sm=ORIN))
    planner.steps.append(Step(keys.rows, tactics))
    linear(planner, project, mixed, out, Epilogue(residual=residual))
