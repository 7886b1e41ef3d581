"""LayerNorm. A row is held as two tiles, FIRST and SECOND wide, since 192 is no power of two.

The second tile ends at the end of the row, so at some widths the two tiles overlap.
"""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import as_operand, await_inputs, gain_and_shift, row_starts


@triton.jit
def unrepeated(
    x: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> tl.tensor:
    """Zeroes the columns of the second tile that overlap the first tile."""
    if FIRST + SECOND > WIDTH:
        x = tl.where(columns >= FIRST, x, tl.zeros_like(x))
    return x


@triton.jit
def normalised(
    starts: tl.tensor,  # (ROWS, 1) pointers
    affine: tl.tuple,  # (gain, shift) of the first tile, then of the second
    like: tl.tensor,  # a pointer whose element type is the result's type
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    EPSILON: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    c0, c1 = tl.arange(0, FIRST)[None, :], WIDTH - SECOND + tl.arange(0, SECOND)[None, :]
    x0, x1 = tl.load(starts + c0).to(tl.float32), tl.load(starts + c1).to(tl.float32)
    mean = (tl.sum(x0, 1) + tl.sum(unrepeated(x1, c1, WIDTH, FIRST, SECOND), 1))[:, None] / WIDTH
    x0, x1 = x0 - mean, x1 - mean
    squares = tl.sum(x0 * x0, 1) + tl.sum(unrepeated(x1 * x1, c1, WIDTH, FIRST, SECOND), 1)
    scale = tl.rsqrt(squares / WIDTH + EPSILON)[:, None]
    return (
        as_operand(x0 * scale, affine[0], affine[1], like, SM),
        as_operand(x1 * scale, affine[2], affine[3], like, SM),
    )


@triton.jit
def normalise(
    source: tl.tensor,
    norm: tl.tensor,  # (2, WIDTH): the gain and shift that give the next layer's operand
    out: tl.tensor,  # (rows, WIDTH)
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    SOURCE_IMAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real, rows = wanted[:, None] < batch * TOKENS, tl.minimum(wanted, batch * TOKENS - 1)
    c0, c1 = tl.arange(0, FIRST), WIDTH - SECOND + tl.arange(0, SECOND)
    affine = gain_and_shift(norm, c0, WIDTH) + gain_and_shift(norm, c1, WIDTH)
    await_inputs(early, SM)
    source += row_starts(rows, TOKENS, WIDTH, SOURCE_IMAGE)
    x0, x1 = normalised(source, affine, out, WIDTH, FIRST, SECOND, EPSILON, SM)
    tl.store(out + rows[:, None] * WIDTH + c0, x0, real)
    tl.store(out + rows[:, None] * WIDTH + c1, x1, real)


@triton.jit
def pass_class_token(
    token: tl.tensor,
    token_norm: tl.tensor,  # (2, WIDTH), or None
    passed: tl.tensor,  # or None
    position: tl.tensor,  # (WIDTH,), or None if `kept` is None
    kept: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKEN_IMAGE: tl.constexpr,
    KEPT_IMAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """One image's `passed = token + LayerNorm(token)` and `kept = passed + position`."""
    image, channels = tl.program_id(2), tl.arange(0, PADDED_WIDTH)
    real = channels < WIDTH
    if token_norm is not None:
        gain = tl.load(token_norm + channels, real, 0.0)
        shift = tl.load(token_norm + WIDTH + channels, real, 0.0)
    if kept is not None:
        added = tl.load(position + channels, real, 0.0)
    await_inputs(early, SM)
    x = tl.load(token + image * TOKEN_IMAGE + channels, real, 0.0).to(tl.float32)
    if token_norm is not None:
        centred = tl.where(real, x - tl.sum(x) / WIDTH, 0.0)
        x += centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPSILON) * gain + shift
    if passed is not None:
        tl.store(passed + image * TOKEN_IMAGE + channels, x.to(tl.float16), real)
    if kept is not None:
        tl.store(kept + image * KEPT_IMAGE + channels, (x + added).to(tl.float16), real)
