"""One convolution or linear layer, and the calls of the kernels that compute it."""

from dataclasses import dataclass
from math import gcd

import numpy as np

from tokenrt.bundle.targets import B200, THOR
from tokenrt.plugins.planning import (
    BATCH,
    Call,
    Constant,
    Planner,
    Tactic,
    View,
    call,
    dividing,
    powers_of_two,
    tiles,
)
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.norms import halves
from tokenrt.plugins.steps.tiles import Tile

LONGEST_ROW_AT_ONCE = 1536  # bytes; a loop-free product holds 48 rows in shared memory


@dataclass(frozen=True)
class Windows:
    """Where a convolution's windows lie in a channel-last map."""

    height: int
    width: int
    stride: int = 1
    pad: int = 0
    lead: int = 0  # rows of the output that come before the first window's


@dataclass(frozen=True)
class Epilogue:
    """The operations that follow a layer's bias, in the order that they run."""

    gelu: bool = False
    residual: View | None = None
    residual_gain: np.ndarray | None = None
    relu: bool = False
    next_layer: PackedLayer | None = None  # the result is quantised for this layer, if it is INT8


class Product:
    """A layer, its epilogue and its output: the arguments that all its tactics share."""

    def __init__(self, planner: Planner, layer: PackedLayer, out: View, epilogue: Epilogue) -> None:
        self.layer, self.out, self.depth = layer, out, layer.weight[0].size
        self.padded = 16 if layer.outputs <= 16 else tiles(layer.outputs, 32) * 32
        self.batch, self.operand_bytes = planner.batch, np.dtype(layer.dtype).itemsize
        residual, next_layer = epilogue.residual, epilogue.next_layer
        next_operand = next_layer.operand if next_layer and next_layer.dtype == "int8" else None

        def constant(array: np.ndarray | None, dtype: str = "float32") -> View | None:
            """Adds the array to the pool, padded to whole tiles of columns."""
            if array is None:
                return None
            rows = array.reshape(layer.outputs, -1).astype(dtype)
            return planner.constant(np.pad(rows, ((0, self.padded - layer.outputs), (0, 0))))

        self.arguments = {
            "weight": constant(layer.weight, layer.dtype),
            "scale": constant(layer.scale),
            "bias": constant(layer.bias),
            "operand": None if next_operand is None else planner.constant(next_operand),
            "residual": residual,
            "residual_gain": constant(epilogue.residual_gain),
            "out": out,
            "batch": BATCH,
        }
        residual_image = residual.image if residual and residual.buffer.space != "constants" else 0
        self.constants: dict[str, Constant] = {
            "TOKENS": out.rows,
            "K": self.depth,
            "N": out.row,  # includes a map's padding, written as zeros to keep the stores wide
            "PADDED_N": self.padded,
            "GELU": epilogue.gelu,
            "RELU": epilogue.relu,
            "RESIDUAL_IMAGE": residual_image,
            "OUT_IMAGE": out.image,
        }

    def looped(self, source: View, tile: Tile, windows: Windows | None = None) -> Tactic:
        windows, size = windows or Windows(1, source.rows), self.operand_bytes
        side = self.layer.weight.shape[2] if self.layer.weight.ndim == 4 else 1
        runs = side if windows.pad else 1
        run = side // runs * source.width
        columns, step = gcd(self.padded, tile.columns), dividing(run, tile.step // size)
        convolve = call(
            "kernels.product:convolve",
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
            ROW_PARTS=powers_of_two(tile.rows),
            COLUMN_PARTS=powers_of_two(columns),
            STEP=step,
            BY_COLUMNS=tile.by_columns,
        )
        if tile.only_sm == THOR:  # Triton emits INT8 tcgen05 instructions only for a B200
            convolve = convolve.compiled_with(compiled_as=B200)
        shared_bytes = (tile.rows + columns) * step * size * tile.stages
        return Tactic([convolve], tile.loads, shared_bytes, tile.only_sm)

    def at_once(
        self, source: View, columns: int, norm: View | None = None, epsilon: float = 0
    ) -> Call:
        columns = dividing(self.padded, columns)
        return call(
            "kernels.product:project_once",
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
        return self.depth * self.operand_bytes <= LONGEST_ROW_AT_ONCE
