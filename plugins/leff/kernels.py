"""LeFF's depth-wise convolution, with its GELU and the class token's bypass."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import (
    add_products,
    as_stored,
    await_inputs,
    computed_once,
    gain_and_shift,
    gelu,
    in_parts,
    pairs_to_int8,
)
from tokenrt.plugins.kernels.epilogue import finished, zero_sums
from tokenrt.plugins.kernels.norm import pass_class_token
from tokenrt.plugins.kernels.product import add_all_products


@triton.jit
def load_taps(first: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """Nine taps and the bias, each (1, COLUMNS)."""
    taps = ()
    for tap in tl.static_range(10):
        taps += (tl.load(first + tap * DEPTH),)
    return taps


@triton.jit
def mixed_lines(
    corner: tl.tensor,  # (ACROSS, COLUMNS) pointers into line `top` of the grid
    taps: tl.tuple,
    top: tl.tensor,
    x: tl.tensor,  # (ACROSS, 1)
    GRID_HEIGHT: tl.constexpr,
    GRID_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tuple:
    """The 3x3 convolution and GELU on LINES lines of the grid, in FP16 pairs.

    Each input line takes three loads. It finishes the sum of the output line `above`, continues
    the sum of its own line, and starts the next line's.
    """
    bias = tl.broadcast_to(taps[9], corner.shape)
    above, here, lines = bias, bias, ()
    for line in tl.static_range(-1, LINES + 1):
        y = top + line + 0 * x
        inside = (y >= 0) & (y < GRID_HEIGHT) & (x < GRID_WIDTH)
        places = corner + line * GRID_WIDTH * DEPTH
        left = tl.load(places - DEPTH, inside & (x > 0), 0.0)
        centre = tl.load(places, inside, 0.0)
        right = tl.load(places + DEPTH, inside & (x < GRID_WIDTH - 1), 0.0)
        if line >= 1:
            done = add_products(above, left, taps[6], centre, taps[7], right, taps[8], SM)
            lines += (gelu(done, SM),)
        above = add_products(here, left, taps[3], centre, taps[4], right, taps[5], SM)
        here = add_products(bias, left, taps[0], centre, taps[1], right, taps[2], SM)
    return lines


@triton.jit
def all_quantised(
    lines: tl.tuple, gain: tl.tensor, shift: tl.tensor, like: tl.tensor, SM: tl.constexpr
) -> tl.tuple:
    steps = ()
    for at in tl.static_range(len(lines)):
        if gain.dtype == tl.float16:
            steps += (pairs_to_int8(lines[at], gain, shift, SM),)
        else:
            steps += (as_stored(lines[at].to(tl.float32) * gain + shift, like),)
    return steps


@triton.jit
def mix(
    source: tl.tensor,  # (batch, GRID_HEIGHT, GRID_WIDTH, DEPTH), as `out` is
    taps: tl.tensor,  # (10, DEPTH); the last is the bias
    operand: tl.tensor,  # (2, DEPTH): the gain and shift that quantise `out` to INT8, or None
    out: tl.tensor,
    token: tl.tensor,
    token_norm: tl.tensor,
    passed: tl.tensor,
    position: tl.tensor,
    kept: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKEN_IMAGE: tl.constexpr,
    KEPT_IMAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    GRID_HEIGHT: tl.constexpr,
    GRID_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACROSS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes LINES lines of a strip of the grid, and COLUMNS channels.

    An extra column of programs handles the class token, so that no other waits for its LayerNorm.
    """
    if tl.program_id(0) < DEPTH // COLUMNS:
        STRIPS: tl.constexpr = (GRID_WIDTH + ACROSS - 1) // ACROSS
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        top = tl.program_id(1) // STRIPS * LINES
        x = tl.program_id(1) % STRIPS * ACROSS + tl.arange(0, ACROSS)[:, None]
        start = ((tl.program_id(2) * GRID_HEIGHT + top) * GRID_WIDTH + x) * DEPTH + columns[None, :]
        window = load_taps(taps + columns[None, :], DEPTH)
        if operand is not None:
            gain, shift = gain_and_shift(operand, columns, DEPTH)
        await_inputs(early, SM)
        mixed = mixed_lines(
            source + start, window, top, x, GRID_HEIGHT, GRID_WIDTH, DEPTH, LINES, SM
        )
        if operand is not None:
            mixed = all_quantised(mixed, gain, shift, out, SM)
        for line in tl.static_range(LINES):
            real = x < GRID_WIDTH
            if GRID_HEIGHT % LINES != 0:
                real &= top + line + 0 * x < GRID_HEIGHT
            tl.store(out + start + line * GRID_WIDTH * DEPTH, mixed[line], real)
    elif tl.program_id(1) == 0:
        pass_class_token(
            token, token_norm, passed, position, kept, early, SM,
            TOKEN_IMAGE, KEPT_IMAGE, WIDTH, PADDED_WIDTH, EPSILON,
        )  # fmt: skip


@triton.jit
def mix_and_project(
    source: tl.tensor,  # (batch, GRID_HEIGHT, GRID_WIDTH, DEPTH)
    taps: tl.tensor,
    operand: tl.tensor,
    weight: tl.tensor,  # (WIDTH, DEPTH)
    scale: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,  # the block's input, whose patches are the residual
    token_norm: tl.tensor,
    passed: tl.tensor,  # the block's output
    position: tl.tensor,
    kept: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKEN_IMAGE: tl.constexpr,
    KEPT_IMAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    GRID_HEIGHT: tl.constexpr,
    GRID_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GELU: tl.constexpr,
    ACROSS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMN_PARTS: tl.constexpr,  # powers of two whose sum is WIDTH
    STEP: tl.constexpr,
) -> None:
    """`mix` and the projection in one launch: STEP channels are mixed, and then multiplied.

    A program takes LINES lines of a strip of the grid. The last program handles the class token.
    """
    STRIPS: tl.constexpr = (GRID_WIDTH + ACROSS - 1) // ACROSS
    if tl.program_id(0) < (GRID_HEIGHT + LINES - 1) // LINES * STRIPS:
        image, top = tl.program_id(2), tl.program_id(0) // STRIPS * LINES
        x = tl.program_id(0) % STRIPS * ACROSS + tl.arange(0, ACROSS)[:, None]
        step, columns = tl.arange(0, STEP), in_parts(0, COLUMN_PARTS)
        corner = source + ((image * GRID_HEIGHT + top) * GRID_WIDTH + x) * DEPTH + step[None, :]
        sums = ()
        for part in tl.static_range(len(COLUMN_PARTS)):
            for _ in tl.static_range(LINES):
                sums += (zero_sums(weight, ACROSS, COLUMN_PARTS[part]),)
        await_inputs(early, SM)
        for start in range(0, DEPTH, STEP):
            window = load_taps(taps + start + step[None, :], DEPTH)
            mixed = mixed_lines(
                corner + start, window, top, x, GRID_HEIGHT, GRID_WIDTH, DEPTH, LINES, SM
            )
            if operand is not None:
                gain, shift = gain_and_shift(operand, start + step, DEPTH)
                mixed = all_quantised(mixed, gain, shift, weight, SM)
            operands, weights = (), ()
            for line in tl.static_range(LINES):
                operands += (computed_once(mixed[line], SM),)
            for part in tl.static_range(len(COLUMN_PARTS)):
                filters = weight + columns[part][None, :] * DEPTH + step[:, None]
                weights += (tl.load(filters + start),)
            sums = add_all_products(sums, operands, weights)
        for part in tl.static_range(len(COLUMN_PARTS)):
            scales = None if scale is None else tl.load(scale + columns[part])[None, :]
            biases = tl.load(bias + columns[part])[None, :]
            for line in tl.static_range(LINES):
                patches = 1 + (top + line) * GRID_WIDTH + x
                places = image * TOKEN_IMAGE + patches * WIDTH + columns[part][None, :]
                real = (top + line + 0 * x < GRID_HEIGHT) & (x < GRID_WIDTH)
                values = finished(
                    sums[part * LINES + line], scales, biases, None, tl.load(token + places, real),
                    None, None, columns[part], passed, GELU, False, WIDTH, SM,
                )  # fmt: skip
                tl.store(passed + places, values, real)
    else:
        pass_class_token(
            token, token_norm, passed, position, kept, early, SM,
            TOKEN_IMAGE, KEPT_IMAGE, WIDTH, PADDED_WIDTH, EPSILON,
        )  # fmt: skip
