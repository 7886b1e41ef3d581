"""Runs each piece of inline PTX beside the plain twin that the interpreter runs in its place."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import (
    ROUNDER,
    add_products,
    clamped_int8,
    gelu,
    pairs_to_int8,
    widened,
)


@triton.jit
def run_twins(
    values: tl.tensor,  # (3, COUNT) FP16: inputs, gains and shifts
    out: tl.tensor,  # (10, COUNT) FP16: GELUs, roundings, sums, clamps, widenings; the PTX first
    early: tl.tensor,
    SM: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + places)
    gain, shift = tl.load(values + COUNT + places), tl.load(values + 2 * COUNT + places)
    tl.store(out + places, gelu(x, SM))
    tl.store(out + COUNT + places, gelu(x, 0))
    tl.store(out + 2 * COUNT + places, pairs_to_int8(x, gain, shift, SM).to(tl.float16))
    tl.store(out + 3 * COUNT + places, pairs_to_int8(x, gain, shift, 0).to(tl.float16))
    small = tl.minimum(tl.abs(x), 9.0).to(tl.float16)
    tl.store(
        out + 4 * COUNT + places, add_products(shift, small, gain, gain, gain, small, shift, SM)
    )
    tl.store(
        out + 5 * COUNT + places, add_products(shift, small, gain, gain, gain, small, shift, 0)
    )
    steps = x.to(tl.float32) + ROUNDER
    tl.store(out + 6 * COUNT + places, clamped_int8(steps, -128, SM).to(tl.float16))
    tl.store(out + 7 * COUNT + places, clamped_int8(steps, -128, 0).to(tl.float16))
    tl.store(out + 8 * COUNT + places, widened(places.to(tl.int8), SM))
    tl.store(out + 9 * COUNT + places, widened(places.to(tl.int8), 0))
