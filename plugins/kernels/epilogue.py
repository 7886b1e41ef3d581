"""The epilogue of every product: scale and bias, GELU, the residual add, ReLU, and rounding."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import ROUNDER, clamped_int8, gain_and_shift, gelu, widened


@triton.jit
def zero_sums(weight: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if weight.dtype.element_ty == tl.int8:
        return tl.zeros((ROWS, COLUMNS), tl.int32)
    else:
        return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def finished(
    sums: tl.tensor,  # (ROWS, COLUMNS)
    scales: tl.tensor,  # (1, COLUMNS), or None
    biases: tl.tensor,
    blank: tl.tensor,  # (ROWS, 1), true for rows that get only the residual; or None
    added: tl.tensor,  # the residual, or None
    residual_gain: tl.tensor,  # (N,), or None
    operand: tl.tensor,  # (2, N) gain and shift that quantise for the next layer, or None
    columns: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    RELU: tl.constexpr,
    N: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """The layer's result, in the type that `out` points to."""
    IS_INT8: tl.constexpr = out.dtype.element_ty == tl.int8
    # If only additions follow the bias, ROUNDER is folded into the bias, which saves an add.
    FOLD_ROUNDER: tl.constexpr = IS_INT8 and not GELU and operand is None and blank is None
    values = sums.to(tl.float32)
    if scales is not None:
        values *= scales
    if FOLD_ROUNDER:
        biases += ROUNDER
    values += biases
    if GELU:
        values = gelu(values, SM)
    if blank is not None:
        values = tl.where(blank, 0.0, values)
    if added is not None:
        if added.dtype == tl.int8:  # going through FP16 halves the bytes moved between threads
            added = widened(added, SM)
        added = added.to(tl.float32)
        if residual_gain is None:
            values += added
        else:
            values = tl.fma(added, tl.load(residual_gain + columns)[None, :], values)
    if FOLD_ROUNDER:
        return clamped_int8(values, 0 if RELU else -128, SM)
    else:
        if RELU:
            values = tl.maximum(values, 0.0)
        if operand is not None:
            gain, shift = gain_and_shift(operand, columns, N)
            values = values * gain + shift
        if IS_INT8:
            return clamped_int8(values.to(tl.float32) + ROUNDER, -128, SM)
        else:
            return values.to(out.dtype.element_ty)
