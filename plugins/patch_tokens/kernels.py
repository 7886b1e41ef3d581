"""Cuts uint8 images into patches."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import as_operand, await_inputs, gain_and_shift


@triton.jit
def lay_out_patches(
    images: tl.tensor,  # (batch, HEIGHT, WIDTH, 3) uint8
    operand: tl.tensor,  # (2, LENGTH): the gain and shift from a byte to the layer's operand
    out: tl.tensor,  # (batch, patches, LENGTH): a patch's lines one after another, then zeros
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = HEIGHT // SIDE
    ACROSS: tl.constexpr = WIDTH // SIDE
    program = tl.program_id(0)
    patches = program // (LENGTH // COLUMNS) * ROWS + tl.arange(0, ROWS)
    columns = program % (LENGTH // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    top = patches // (DOWN * ACROSS) * HEIGHT + patches // ACROSS % DOWN * SIDE
    corners = (top * WIDTH + patches % ACROSS * SIDE) * 3
    inside = columns // (3 * SIDE) * (3 * WIDTH) + columns % (3 * SIDE)
    real = patches[:, None] < batch * DOWN * ACROSS
    is_pixel = real & (columns[None, :] < 3 * SIDE * SIDE)
    gain, shift = gain_and_shift(operand, columns, LENGTH)
    await_inputs(early, SM)
    levels = tl.load(images + corners[:, None] + inside[None, :], is_pixel, 0).to(tl.float32)
    places = out + patches[:, None] * LENGTH + columns[None, :]
    tl.store(places, as_operand(levels, gain, shift, out, SM), real)
