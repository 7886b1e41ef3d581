"""Convolutions and linear layers.

A layer is INT8 if its weights are. Weights are (PADDED_N, K), and `scale`, if given, multiplies
the sums. The product's rows are the output pixels or tokens of all images, TOKENS for each image.
"""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import await_inputs, gain_and_shift, in_parts, row_starts
from tokenrt.plugins.kernels.epilogue import finished, zero_sums
from tokenrt.plugins.kernels.norm import normalised, unrepeated


@triton.jit
def own_tile(
    rows: tl.tensor,
    PADDED_N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and first column.

    Neighbouring programs share rows, or columns if BY_COLUMNS. The shared operand is then read
    from DRAM once, however small the cache is.
    """
    program = tl.program_id(0)
    if BY_COLUMNS:
        down = tl.cdiv(rows, ROWS)
        return program % down * ROWS, program // down * COLUMNS
    else:
        across = PADDED_N // COLUMNS
        return program // across * ROWS, program % across * COLUMNS


@triton.jit
def add_all_products(sums: tl.tuple, operands: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """Adds `operands[band] @ weights[part]` to `sums[part * len(operands) + band]`."""
    totals = ()
    for part in tl.static_range(len(weights)):
        for band in tl.static_range(len(operands)):
            so_far = sums[part * len(operands) + band]
            totals += (tl.dot(operands[band], weights[part], so_far, out_dtype=so_far.dtype),)
    return totals


@triton.jit
def store_tile(
    out: tl.tensor,
    wanted: tl.tensor,  # (ROWS,) rows, some of which may lie past the last
    columns: tl.tensor,
    values: tl.tensor,
    batch: tl.tensor,
    TOKENS: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    OUT_IMAGE: tl.constexpr,
) -> None:
    real = wanted[:, None] < batch * TOKENS
    if N < PADDED_N:
        real &= columns[None, :] < N
    tl.store(out + row_starts(wanted, TOKENS, N, OUT_IMAGE) + columns, values, real)


@triton.jit
def outside_bits(first: tl.tensor, LENGTH: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Along one axis, bit t is set where tap t of a window that starts at `first` is padding."""
    before, inside = tl.maximum(-first, 0), tl.minimum(LENGTH - first, SIDE)
    return (1 << before) - 1 + (1 << SIDE) - (1 << inside)


@triton.jit
def convolve(
    source: tl.tensor,  # channel-last, in the weights' type
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    operand: tl.tensor,  # (2, N) gain and shift that quantise for the next layer, or None
    residual: tl.tensor,  # or None
    residual_gain: tl.tensor,  # (N,), or None
    out: tl.tensor,
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    GELU: tl.constexpr,
    RELU: tl.constexpr,
    SOURCE_IMAGE: tl.constexpr,
    RESIDUAL_IMAGE: tl.constexpr,  # 0 for a constant
    OUT_IMAGE: tl.constexpr,
    LEAD: tl.constexpr,  # rows before each image's first window; they get only the residual
    WINDOWS: tl.constexpr,  # windows in one line of the output
    HEIGHT: tl.constexpr,  # HEIGHT, WIDTH and CHANNELS are the source's
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    PAD: tl.constexpr,
    DEPTH: tl.constexpr,  # elements in each contiguous run of a window
    RUNS: tl.constexpr,  # runs in a line of a window: one for each pixel, or 1 if PAD is 0
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROW_PARTS: tl.constexpr,  # powers of two whose sum is ROWS
    COLUMN_PARTS: tl.constexpr,  # powers of two whose sum is COLUMNS
    STEP: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
) -> None:
    """A convolution as one product. A linear layer is the 1x1 case, on one line of pixels.

    The sides of a Triton tensor are powers of two, so a tile of any other size is held in parts.
    """
    first_row, first_column = own_tile(batch * TOKENS, PADDED_N, ROWS, COLUMNS, BY_COLUMNS)
    wanted, columns = in_parts(first_row, ROW_PARTS), in_parts(first_column, COLUMN_PARTS)
    step, last_row = tl.arange(0, STEP), batch * TOKENS - 1
    corners, outside = (), ()
    for band in tl.static_range(len(ROW_PARTS)):
        rows = tl.minimum(wanted[band], last_row)
        if K == CHANNELS and STRIDE == 1 and LEAD == 0:
            corner = row_starts(rows, TOKENS, CHANNELS, SOURCE_IMAGE)
        else:
            window = tl.maximum(rows % TOKENS - LEAD, 0)[:, None]
            top, left = window // WINDOWS * STRIDE - PAD, window % WINDOWS * STRIDE - PAD
            corner = rows[:, None] // TOKENS * SOURCE_IMAGE + (top * WIDTH + left) * CHANNELS
            if PAD > 0:
                lines = outside_bits(top, HEIGHT, RUNS)
                outside += (lines << RUNS | outside_bits(left, WIDTH, RUNS),)
        corners += (source + corner + step,)
    filters, scales, biases, sums = (), (), (), ()
    for part in tl.static_range(len(COLUMN_PARTS)):
        filters += (weight + columns[part][None, :] * K + step[:, None],)
        biases += (tl.load(bias + columns[part])[None, :],)
        if scale is not None:
            scales += (tl.load(scale + columns[part])[None, :],)
        for band in tl.static_range(len(ROW_PARTS)):
            sums += (zero_sums(weight, ROW_PARTS[band], COLUMN_PARTS[part]),)
    # `batch >> 30` is 0, but hides the trip count from the compiler. Otherwise it would unroll nine
    # taps, or the few steps of a large tile, and spill registers.
    WOULD_SPILL: tl.constexpr = (PAD > 0 and K // STEP == 9) or ROWS * COLUMNS > 128 * 128
    end = K + (batch >> 30) if WOULD_SPILL else K
    await_inputs(early, SM)
    for start in range(0, end, STEP):
        down, across = start // DEPTH // RUNS, start // DEPTH % RUNS
        run = start if DEPTH == K else (down * WIDTH + across) * CHANNELS + start % DEPTH
        operands, weights = (), ()
        for band in tl.static_range(len(ROW_PARTS)):
            places = corners[band] + tl.multiple_of(run, 16)
            if PAD > 0:
                tap = 1 << (RUNS + down) | 1 << across
                operands += (tl.load(places, outside[band] & tap == 0, 0),)
            else:
                operands += (tl.load(places),)
        for part in tl.static_range(len(COLUMN_PARTS)):
            weights += (tl.load(filters[part] + start),)
        sums = add_all_products(sums, operands, weights)
    for part in tl.static_range(len(COLUMN_PARTS)):
        for band in tl.static_range(len(ROW_PARTS)):
            rows, added = tl.minimum(wanted[band], last_row), None
            if residual is not None:
                starts = residual + row_starts(rows, TOKENS, N, RESIDUAL_IMAGE)
                added = tl.load(starts + columns[part])
            values = finished(
                sums[part * len(ROW_PARTS) + band],
                None if scale is None else scales[part],
                biases[part],
                rows[:, None] % TOKENS < LEAD if LEAD > 0 else None,
                added, residual_gain, operand, columns[part], out, GELU, RELU, N, SM,
            )  # fmt: skip
            store_tile(
                out, wanted[band], columns[part], values, batch, TOKENS, N, PADDED_N, OUT_IMAGE
            )


@triton.jit
def project_once(
    source: tl.tensor,
    norm: tl.tensor,  # (2, K) for a LayerNorm of `source`; None if `source` needs none
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    operand: tl.tensor,
    residual: tl.tensor,
    residual_gain: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    GELU: tl.constexpr,
    RELU: tl.constexpr,
    SOURCE_IMAGE: tl.constexpr,
    RESIDUAL_IMAGE: tl.constexpr,
    OUT_IMAGE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A loop-free linear layer for an idle GPU. Its weights load during the previous launch."""
    first, left_column = own_tile(batch * TOKENS, PADDED_N, ROWS, COLUMNS, False)
    wanted, columns = first + tl.arange(0, ROWS), left_column + tl.arange(0, COLUMNS)
    rows = tl.minimum(wanted, batch * TOKENS - 1)
    k0, k1 = tl.arange(0, FIRST), K - SECOND + tl.arange(0, SECOND)
    weights = weight + columns[None, :] * K
    w0, w1 = tl.load(weights + k0[:, None]), tl.load(weights + k1[:, None])
    w1 = unrepeated(w1, k1[:, None], K, FIRST, SECOND)
    scales = None if scale is None else tl.load(scale + columns)[None, :]
    biases = tl.load(bias + columns)[None, :]
    if norm is not None:
        affine = gain_and_shift(norm, k0, K) + gain_and_shift(norm, k1, K)
    await_inputs(early, SM)
    source += row_starts(rows, TOKENS, K, SOURCE_IMAGE)
    if norm is None:
        x0, x1 = tl.load(source + k0), tl.load(source + k1)
    else:
        x0, x1 = normalised(source, affine, weight, K, FIRST, SECOND, EPSILON, SM)
    added = None
    if residual is not None:
        added = tl.load(residual + row_starts(rows, TOKENS, N, RESIDUAL_IMAGE) + columns)
    sums = zero_sums(weight, ROWS, COLUMNS)
    sums = tl.dot(x1, w1, tl.dot(x0, w0, sums, out_dtype=sums.dtype), out_dtype=sums.dtype)
    values = finished(
        sums, scales, biases, None, added, residual_gain, operand, columns, out, GELU, RELU, N, SM
    )
    store_tile(out, wanted, columns, values, batch, TOKENS, N, PADDED_N, OUT_IMAGE)


@triton.jit
def project_rows(
    source: tl.tensor,
    norm: tl.tensor,  # (2, K)
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    GELU: tl.constexpr,
    RELU: tl.constexpr,
    SOURCE_IMAGE: tl.constexpr,
    OUT_IMAGE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,  # columns for each program, computed COLUMNS at a time
    COLUMNS: tl.constexpr,
) -> None:
    """A LayerNorm and a linear layer. The normalised rows stay in registers throughout the loop."""
    first, left_column = own_tile(batch * TOKENS, PADDED_N, ROWS, SPAN, False)
    wanted = first + tl.arange(0, ROWS)
    k0, k1 = tl.arange(0, FIRST), K - SECOND + tl.arange(0, SECOND)
    affine = gain_and_shift(norm, k0, K) + gain_and_shift(norm, k1, K)
    await_inputs(early, SM)
    source += row_starts(tl.minimum(wanted, batch * TOKENS - 1), TOKENS, K, SOURCE_IMAGE)
    x0, x1 = normalised(source, affine, weight, K, FIRST, SECOND, EPSILON, SM)
    x1 = unrepeated(x1, k1[None, :], K, FIRST, SECOND)
    for start in range(0, SPAN, COLUMNS):
        columns = left_column + start + tl.arange(0, COLUMNS)
        weights = weight + columns[None, :] * K
        sums = zero_sums(weight, ROWS, COLUMNS)
        sums = tl.dot(x0, tl.load(weights + k0[:, None]), sums, out_dtype=sums.dtype)
        sums = tl.dot(x1, tl.load(weights + k1[:, None]), sums, out_dtype=sums.dtype)
        scales = None if scale is None else tl.load(scale + columns)[None, :]
        biases = tl.load(bias + columns)[None, :]
        values = finished(
            sums, scales, biases, None, None, None, operand, columns, out, GELU, RELU, N, SM
        )
        store_tile(out, wanted, columns, values, batch, TOKENS, N, PADDED_N, OUT_IMAGE)
