"""Convolutions and linear layers as steps, with the tile shapes that they are offered in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from tokenrt.plugins.planning import (
    ANY,
    BATCH,
    BUSY,
    FULL,
    IDLE,
    LOADED,
    Call,
    Constant,
    Loads,
    Planner,
    Step,
    Tactic,
    View,
    call,
    dividing,
    tiles,
)
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.norms import halves, normalise

FEW_ROWS = 16  # an image's: class tokens, whose steps are too short to be worth a choice
LONGEST_ROW_AT_ONCE = 1536  # bytes; a loop-free product holds 48 of them in shared memory


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    loads: Loads
    warps: int = 4
    stages: int = 3
    step: int = 128  # at most this many operands at a time at INT8, and half as many at FP16


SMALL_TILES = (Tile(64, 64, IDLE, stages=4), Tile(32, 32, IDLE, stages=4, step=256))
LARGE_TILES = (
    Tile(128, 64, LOADED),
    Tile(64, 128, LOADED),
    Tile(64, 64, LOADED),
    Tile(128, 128, FULL, warps=8),  # with 4, Triton 3.9 spills
    Tile(32, 64, BUSY, warps=2),
)
STEM_TILES = (Tile(128, 64, ANY), Tile(256, 64, (2000, inf), warps=8))
MAP_TILES = (
    Tile(64, 32, IDLE, stages=4, step=512),
    SMALL_TILES[1],
    Tile(128, 64, LOADED),
    Tile(64, 64, BUSY, stages=4),
    Tile(64, 64, FULL),
    Tile(128, 128, FULL, warps=8),
)
PATCH_TILES = (Tile(16, 32, IDLE, stages=4, step=512), LARGE_TILES[0], Tile(64, 64, FULL))


@dataclass(frozen=True)
class Windows:
    """Where a convolution's windows lie in a channel-last map."""

    height: int
    width: int
    stride: int = 1
    pad: int = 0
    lead: int = 0  # rows of the output that come before the first window's


@dataclass(frozen=True)
class Finish:
    """What follows a layer's bias, in this order."""

    gelu: bool = False
    residual: View | None = None
    residual_gain: np.ndarray | None = None
    relu: bool = False
    then: PackedLayer | None = None  # the layer whose operand the result is


class Product:
    """One layer with its output."""

    def __init__(self, planner: Planner, layer: PackedLayer, out: View, finish: Finish) -> None:
        self.layer, self.out, self.depth = layer, out, layer.weight[0].size
        self.padded = 16 if layer.outputs <= 16 else tiles(layer.outputs, 32) * 32
        residual, then = finish.residual, finish.then

        def constant(array: np.ndarray | None, dtype: str = "float32") -> View | None:
            """Padded to whole tiles of columns."""
            if array is None:
                return None
            rows = array.reshape(layer.outputs, -1).astype(dtype)
            return planner.constant(np.pad(rows, ((0, self.padded - layer.outputs), (0, 0))))

        self.arguments = {
            "weight": constant(layer.weight, layer.dtype),
            "scale": constant(layer.scale),
            "bias": constant(layer.bias),
            "operand": planner.constant(then.operand) if then and then.dtype == "int8" else None,
            "residual": residual,
            "residual_gain": constant(finish.residual_gain),
            "out": out,
            "batch": BATCH,
        }
        is_shared = not residual or residual.buffer.space == "constants"
        self.constants: dict[str, Constant] = {
            "TOKENS": out.rows,
            "K": self.depth,
            "N": out.row,  # a map's padding gets zeros, so that its stores stay wide
            "PADDED_N": self.padded,
            "GELU": finish.gelu,
            "RELU": finish.relu,
            "RESIDUAL_IMAGE": 0 if is_shared or not residual else residual.image,
            "OUT_IMAGE": out.image,
        }

    def looped(self, source: View, tile: Tile, windows: Windows | None = None) -> Tactic:
        windows, size = windows or Windows(1, source.rows), np.dtype(self.layer.dtype).itemsize
        side = self.layer.weight.shape[2] if self.layer.weight.ndim == 4 else 1
        runs, columns = side if windows.pad else 1, dividing(self.padded, tile.columns)
        step = dividing(run := side // runs * source.width, tile.step // size)
        convolve = call(
            "steps.product_kernels:convolve",
            (self.padded // columns, self.out.rows),
            {"source": source, **self.arguments},
            tile.warps,
            tile.stages,
            **self.constants,
            SOURCE_IMAGE=source.image,
            LEAD=windows.lead,
            WINDOWS=(windows.width + 2 * windows.pad - side) // windows.stride + 1,
            HEIGHT=windows.height,
            WIDTH=windows.width,
            CHANNELS=source.width,
            STRIDE=windows.stride,
            PAD=windows.pad,
            DEPTH=run,
            RUNS=runs,
            ROWS=tile.rows,
            COLUMNS=columns,
            STEP=step,
        )
        return Tactic([convolve], tile.loads, (tile.rows + columns) * step * size * tile.stages)

    def at_once(
        self, source: View, columns: int, norm: View | None = None, epsilon: float = 0
    ) -> Call:
        columns = dividing(self.padded, columns)
        return call(
            "steps.product_kernels:project_once",
            (self.padded // columns, self.out.rows),
            {"source": source, "norm": norm, **self.arguments},
            8 if norm else 4,
            2,
            **self.constants,
            **halves(self.depth),
            SOURCE_IMAGE=source.image,
            EPSILON=epsilon,
            ROWS=16,
            COLUMNS=columns,
        )

    @property
    def fits_at_once(self) -> bool:
        return self.depth * np.dtype(self.layer.dtype).itemsize <= LONGEST_ROW_AT_ONCE


def convolution(
    planner: Planner,
    layer: PackedLayer,
    source: View,
    out: View,
    windows: Windows,
    shapes: Sequence[Tile],
    finish: Finish,
) -> None:
    product = Product(planner, layer, out, finish)
    planner.steps.append(Step(out.rows, [product.looped(source, each, windows) for each in shapes]))


def linear(
    planner: Planner, layer: PackedLayer, source: View, out: View, finish: Finish, few: bool = False
) -> None:
    """`source` is the layer's operand already. `few` rows are not worth a choice."""
    product = Product(planner, layer, out, finish)
    once = [Tactic([product.at_once(source, 32)], IDLE)] if product.fits_at_once else []
    deep = product.looped(source, SMALL_TILES[1])
    if few or out.rows <= FEW_ROWS:
        tactics = [Tactic((once or [deep])[0].calls)]
    else:
        tactics = [*once, *[deep] * (not once or product.depth > 768)]
        tactics += [product.looped(source, each) for each in LARGE_TILES]
    planner.steps.append(Step(out.rows, tactics))


def normalised_linear(
    planner: Planner,
    layer: PackedLayer,
    source: View,
    out: View,
    epsilon: float,
    finish: Finish,
    few: bool = False,
) -> None:
    """A LayerNorm, whose gain and shift are the layer's own, and then the layer."""
    product, norm = Product(planner, layer, out, finish), planner.constant(layer.operand)
    operand = planner.scratch(source.rows, source.width, layer.dtype)

    def apart(tile: Tile) -> Tactic:
        first = normalise(source, norm, operand, epsilon, tile.loads == IDLE)
        second = product.looped(operand, tile)
        return replace(second, calls=[first, *second.calls])

    def together(columns: int, loads: Loads) -> Tactic:
        return Tactic([product.at_once(source, columns, norm, epsilon)], loads)

    # Together, each tile of columns computes the LayerNorm again, which wide rows do not repay.
    if few or out.rows <= FEW_ROWS:
        tactics = [
            together(32, ANY) if source.width <= 768 else Tactic(apart(SMALL_TILES[1]).calls)
        ]
    elif source.width <= 256:
        tactics = [together(64, IDLE), together(128, IDLE), *map(apart, LARGE_TILES)]
    else:
        tactics = list(map(apart, (*SMALL_TILES, *LARGE_TILES)))
    planner.steps.append(Step(out.rows, tactics))


def normalised_linears(
    planner: Planner,
    layers: Mapping[str, PackedLayer],
    source: Callable[[list[str]], View],
    epsilon: float,
    few: bool = False,
) -> dict[str, View]:
    """Each layer's output. Those that have the same operand are one product, on `source(them)`."""
    waiting, made = dict(layers), dict[str, View]()
    while waiting:
        first = next(iter(waiting.values()))
        roles = [role for role, each in waiting.items() if each.has_operand_of(first)]
        layer, rows = PackedLayer.stacked([waiting.pop(role) for role in roles]), source(roles)
        out = planner.scratch(rows.rows, layer.outputs)
        normalised_linear(planner, layer, rows, out, epsilon, Finish(), few)
        made |= {
            role: out.columns(at * first.outputs, first.outputs) for at, role in enumerate(roles)
        }
    return made
