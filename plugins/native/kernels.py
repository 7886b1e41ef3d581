"""The decoder's level, the class map, and small passes over a tensor. Maps are channel-last."""

import triton
import triton.language as tl

from tokenrt.plugins.map_kernels import SLOTS, token_shares
from tokenrt.plugins.steps.element_kernels import (
    ROUNDER,
    as_stored,
    await_inputs,
    clamped_int8,
    gain_and_shift,
    widened,
)


@triton.jit
def between(
    index: tl.tensor, ZOOM: tl.constexpr, LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bilinear enlargement along one axis: the two source indices, and the second one's share."""
    place = tl.maximum((index + 0.5) / ZOOM - 0.5, 0.0)
    first = place.to(tl.int32)
    return first, tl.minimum(first + 1, LENGTH - 1), place - first


@triton.jit
def enlarged(
    coarse: tl.tensor,  # (1, COLUMNS) pointers into one image's (HEIGHT, WIDTH, CHANNELS)
    pixels: tl.tensor,  # (ROWS, 1) of the larger map
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ZOOM: tl.constexpr,
    TYPE: tl.constexpr,  # of the arithmetic
) -> tl.tensor:
    y0, y1, down = between(pixels // (ZOOM * WIDTH), ZOOM, HEIGHT)
    x0, x1, across = between(pixels % (ZOOM * WIDTH), ZOOM, WIDTH)
    a, b = (
        tl.load(coarse + (y0 * WIDTH + x0) * CHANNELS),
        tl.load(coarse + (y0 * WIDTH + x1) * CHANNELS),
    )
    c, d = (
        tl.load(coarse + (y1 * WIDTH + x0) * CHANNELS),
        tl.load(coarse + (y1 * WIDTH + x1) * CHANNELS),
    )
    across, down = across.to(TYPE), down.to(TYPE)
    upper, lower = a + (b.to(TYPE) - a) * across, c + (d.to(TYPE) - c) * across
    return (upper + (lower - upper) * down).to(tl.float16)


@triton.jit
def decode_level(
    source: tl.tensor,  # (batch, HEIGHT * WIDTH, DEPTH): FP16, or INT8
    step_size: tl.tensor,  # its scale, or None
    keys: tl.tensor,
    values: tl.tensor,
    lateral: tl.tensor,  # (N, DEPTH)
    affine: tl.tensor,  # (2, N): the gain from a result to what is stored, and the bias
    coarse: tl.tensor,  # (batch, HEIGHT * WIDTH / 4, N), or None
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_IMAGE: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_IMAGE: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    N: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Projector, lateral convolution, the coarser level enlarged, and ReLU, in one pass.

    The lateral weights are linear, so they meet the tokens' values, and never the map's update.
    """
    image, wanted = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pixels, columns = tl.minimum(wanted, HEIGHT * WIDTH - 1), tl.arange(0, N)
    rows, tokens = image * HEIGHT * WIDTH + pixels, tl.minimum(tl.arange(0, SLOTS), TOKENS - 1)
    sums, logits = tl.zeros((ROWS, N), tl.float32), tl.zeros((ROWS, SLOTS), tl.float32)
    updates = tl.zeros((SLOTS, N), tl.float32)
    if step_size is not None:
        scale = tl.load(step_size)
    await_inputs(early, SM)
    keys += image * KEY_IMAGE + tokens[None, :] * KEY_ROW
    values += image * VALUE_IMAGE + tokens[:, None] * VALUE_ROW
    for start in range(0, DEPTH, STEP):
        steps = start + tl.arange(0, STEP)
        x = widened(tl.load(source + rows * DEPTH + steps[None, :]), SM)
        weights = tl.load(lateral + columns[None, :] * DEPTH + steps[:, None])
        sums, logits = tl.dot(x, weights, sums), tl.dot(x, tl.load(keys + steps[:, None]), logits)
        updates = tl.dot(tl.load(values + steps[None, :]), weights, updates)
    if step_size is not None:
        sums, logits = sums * scale, logits * scale
    gain, bias = gain_and_shift(affine, columns, N)
    total = tl.dot(token_shares(logits, TOKENS), updates.to(tl.float16), sums + bias).to(tl.float16)
    if coarse is not None:
        coarse += image * (HEIGHT * WIDTH // 4) * N + columns[None, :]
        total += enlarged(coarse, pixels, HEIGHT // 2, WIDTH // 2, N, 2, tl.float16)
    if out.dtype.element_ty == tl.int8:
        total = clamped_int8(total.to(tl.float32) * gain + ROUNDER, 0 if RELU else -128, SM)
    elif RELU:
        total = tl.maximum(total, 0.0)
    tl.store(out + rows * N + columns[None, :], total, wanted < HEIGHT * WIDTH)


@triton.jit
def class_map(
    logits: tl.tensor,  # (batch, HEIGHT, WIDTH, CHANNELS), of which the first CLASSES count
    mask: tl.tensor,  # (batch, ZOOM * HEIGHT, ZOOM * WIDTH), as `confidence` is
    confidence: tl.tensor,  # the chosen class's probability, or None
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
    ZOOM: tl.constexpr,
    SPOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The enlarged logits' argmax. A row is the ZOOM x ZOOM cell between four pixels."""
    image, cells = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    line, column, spot = cells // (WIDTH + 1), cells % (WIDTH + 1), tl.arange(0, SPOTS)[None, :]
    dy, dx = spot // ZOOM - ZOOM // 2, spot % ZOOM - ZOOM // 2
    down, across = (dy + 0.5) / ZOOM + 0.5, (dx + 0.5) / ZOOM + 0.5
    y0, y1 = tl.minimum(tl.maximum(line - 1, 0), HEIGHT - 1), tl.minimum(line, HEIGHT - 1)
    x0, x1 = tl.maximum(column - 1, 0), tl.minimum(column, WIDTH - 1)
    above, below = (image * HEIGHT + y0) * WIDTH, (image * HEIGHT + y1) * WIDTH
    best, total = (
        tl.full((ROWS, SPOTS), float("-inf"), tl.float32),
        tl.zeros((ROWS, SPOTS), tl.float32),
    )
    which = tl.zeros((ROWS, SPOTS), tl.int32)
    await_inputs(early, SM)
    for index in tl.range(CLASSES, loop_unroll_factor=UNROLL):
        a = tl.load(logits + (above + x0) * CHANNELS + index).to(tl.float32)
        b = tl.load(logits + (above + x1) * CHANNELS + index).to(tl.float32)
        c = tl.load(logits + (below + x0) * CHANNELS + index).to(tl.float32)
        d = tl.load(logits + (below + x1) * CHANNELS + index).to(tl.float32)
        upper, lower = a + (b - a) * across, c + (d - c) * across
        value = upper + (lower - upper) * down
        which, peak = tl.where(value > best, index, which), tl.maximum(value, best)
        if confidence is not None:
            total = total * tl.exp(best - peak) + tl.exp(value - peak)
        best = peak
    y, x = ZOOM * line + dy, ZOOM * column + dx
    inside = (y >= 0) & (y < ZOOM * HEIGHT) & (x >= 0) & (x < ZOOM * WIDTH) & (spot < ZOOM * ZOOM)
    places = (image * ZOOM * HEIGHT + y) * ZOOM * WIDTH + x
    tl.store(mask + places, which.to(mask.dtype.element_ty), inside)
    if confidence is not None:
        tl.store(confidence + places, (1 / total).to(tl.float16), inside)


@triton.jit
def enlarge(
    source: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ZOOM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PIXELS: tl.constexpr = HEIGHT * WIDTH * ZOOM * ZOOM
    image, wanted = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs(early, SM)
    source += image * HEIGHT * WIDTH * CHANNELS + columns
    values = enlarged(
        source, tl.minimum(wanted, PIXELS - 1), HEIGHT, WIDTH, CHANNELS, ZOOM, tl.float32
    )
    tl.store(out + (image * PIXELS + wanted) * CHANNELS + columns, values, wanted < PIXELS)


@triton.jit
def convert(
    source: tl.tensor,  # (batch, TOKENS, WIDTH), as `out` is
    operand: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`source * gain + shift`, from FP16 to INT8 or back."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gain, shift = gain_and_shift(operand, columns, WIDTH)
    await_inputs(early, SM)
    places = (tl.program_id(2) * TOKENS + rows) * WIDTH + columns[None, :]
    values = tl.load(source + places, rows < TOKENS, 0).to(tl.float32) * gain + shift
    tl.store(out + places, as_stored(values, out), rows < TOKENS)


@triton.jit
def average(
    source: tl.tensor,  # (batch, TOKENS, WIDTH)
    out: tl.tensor,  # (batch, WIDTH)
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    image, columns = tl.program_id(2), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    await_inputs(early, SM)
    for first in range(0, TOKENS, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        places = source + (image * TOKENS + rows) * WIDTH + columns[None, :]
        total += tl.load(places, rows < TOKENS, 0.0).to(tl.float32)
    tl.store(out + image * WIDTH + columns, as_stored(tl.sum(total, 0) / TOKENS, out))


@triton.jit
def channels_first(
    source: tl.tensor,  # (batch, PIXELS, CHANNELS)
    out: tl.tensor,  # (batch, CLASSES, PIXELS)
    early: tl.tensor,
    SM: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    image, pixels = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    classes = tl.program_id(1) * 8 + tl.arange(0, 8)[None, :]
    await_inputs(early, SM)
    values = tl.load(source + (image * PIXELS + pixels) * CHANNELS + classes, pixels < PIXELS)
    places = out + (image * CLASSES + classes) * PIXELS + pixels
    tl.store(places, as_stored(values.to(tl.float32), out), (pixels < PIXELS) & (classes < CLASSES))
