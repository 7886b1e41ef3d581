"""Triton code that both halves of a transformer block use.

A layer is INT8 when it has an `input_scale`, and FP16 when that is None. Weights are (N, K).
"""

import triton
import triton.language as tl


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """The exact GELU to 3e-5, as x * sigmoid(odd polynomial), which needs no erf."""
    square = tl.minimum(x * x, 49.0)
    exponent = x * (-2.3011213 + square * (-0.10677573 + square * 0.0010142631))
    return tl.fdiv(x, 1 + tl.exp2(exponent))


@triton.jit
def to_operand(x: tl.tensor, input_scale: tl.tensor) -> tl.tensor:
    """FP32 values as a layer's input. Adding 1.5 * 2^23 rounds half to even, as ONNX does."""
    if input_scale is None:
        return x.to(tl.float16)
    else:
        steps = tl.clamp(x * (1 / tl.load(input_scale)), -128.0, 127.0)
        return (steps + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def smoothed(x: tl.tensor, gain: tl.tensor, shift: tl.tensor, channels: tl.tensor) -> tl.tensor:
    if gain is not None:
        x = x * tl.load(gain + channels).to(tl.float32) + tl.load(shift + channels).to(tl.float32)
    return x


@triton.jit
def new_sums(input_scale: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if input_scale is None:
        return tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        return tl.zeros((ROWS, COLUMNS), tl.int32)


@triton.jit
def finish_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    input_scale: tl.tensor,
    weight_scale: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    values = sums.to(tl.float32)
    if input_scale is not None:
        values *= tl.load(input_scale) * tl.load(weight_scale + columns)
    return values + tl.load(bias + columns).to(tl.float32)


@triton.jit
def normalised_product(
    rows: tl.tensor,  # (ROWS,) pointers, all to real tokens
    norm_gain: tl.tensor,
    norm_shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    input_scale: tl.tensor,
    weight_scale: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """LayerNorm, then these columns of a linear layer: (ROWS, COLUMNS) FP32."""
    step = tl.arange(0, STEP)
    # Moments about the row's first value, which bounds their cancellation.
    pivot = tl.load(rows).to(tl.float32)
    total, squares = tl.zeros_like(pivot), tl.zeros_like(pivot)
    for start in range(0, WIDTH, STEP):
        x = tl.load(rows[:, None] + start + step).to(tl.float32) - pivot[:, None]
        total += tl.sum(x, 1)
        squares += tl.sum(x * x, 1)
    offset = total / WIDTH
    reciprocal = tl.rsqrt(tl.maximum(squares / WIDTH - offset * offset, 0.0) + EPSILON)
    mean = pivot + offset
    sums = new_sums(input_scale, rows.shape[0], columns.shape[0])
    for start in range(0, WIDTH, STEP):
        x = tl.load(rows[:, None] + start + step).to(tl.float32)
        x = smoothed((x - mean[:, None]) * reciprocal[:, None], norm_gain, norm_shift, start + step)
        weights = tl.load(weight + columns * WIDTH + (start + step)[:, None])
        sums = tl.dot(to_operand(x, input_scale), weights, sums, out_dtype=sums.dtype)
    return finish_sums(sums, bias, input_scale, weight_scale, columns)


@triton.jit
def project_and_add(
    hidden: tl.tensor,  # (batch, TOKENS, DEPTH), already in the layer's type
    residual: tl.tensor,  # (batch, SKIP + TOKENS, WIDTH), as `output` is
    output: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    input_scale: tl.tensor,
    weight_scale: tl.tensor,
    TOKENS: tl.constexpr,
    SKIP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    image = tl.program_id(2).to(tl.int64)
    tokens = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    step = tl.arange(0, STEP)
    rows = hidden + image * TOKENS * DEPTH + tl.minimum(tokens, TOKENS - 1) * DEPTH
    sums = new_sums(input_scale, ROWS, COLUMNS)
    for start in range(0, DEPTH, STEP):
        weights = tl.load(weight + columns * DEPTH + (start + step)[:, None])
        sums = tl.dot(tl.load(rows[:, None] + start + step), weights, sums, out_dtype=sums.dtype)
    values = finish_sums(sums, bias, input_scale, weight_scale, columns)
    if GELU:
        values = gelu(values)
    start_of_image = image * (SKIP + TOKENS) * WIDTH
    places = (SKIP + tokens[:, None]) * WIDTH + columns
    real = tokens[:, None] < TOKENS
    values += tl.load(residual + start_of_image + places, real).to(tl.float32)
    tl.store(output + start_of_image + places, values.to(tl.float16), real)
