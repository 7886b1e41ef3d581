"""Attention among a few wide tokens, which are their own values."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import await_inputs, gain_and_shift
from tokenrt.plugins.kernels.maps import token_shares


@triton.jit
def attend_tokens(
    source: tl.tensor,  # (batch, TOKENS, WIDTH) before its LayerNorm, as `out` is
    norm: tl.tensor,
    keys: tl.tensor,  # (batch, TOKENS, DEPTH), as `queries` is
    queries: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KEY_ROW: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    EPSILON: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Some columns of `y + softmax(keys queries^T) y`, where y is the LayerNorm of `source`."""
    columns, step = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)[None, :]
    slots = tl.arange(0, SLOTS)[:, None]
    rows = tl.program_id(2) * TOKENS + tl.minimum(slots, TOKENS - 1)
    gain, shift = gain_and_shift(norm, columns, WIDTH)
    await_inputs(early, SM)
    logits = tl.zeros((SLOTS, SLOTS), tl.float32)
    for start in range(0, DEPTH, STEP):
        others = tl.trans(tl.load(queries + rows * QUERY_ROW + start + step))
        logits = tl.dot(tl.load(keys + rows * KEY_ROW + start + step), others, logits)
    # The mean and variance are taken about the row's first value, which limits cancellation.
    pivot = tl.load(source + rows * WIDTH).to(tl.float32)
    total, squares = tl.zeros((SLOTS,), tl.float32), tl.zeros((SLOTS,), tl.float32)
    for start in range(0, WIDTH, STEP):
        part = tl.load(source + rows * WIDTH + start + step).to(tl.float32) - pivot
        total += tl.sum(part, 1)
        squares += tl.sum(part * part, 1)
    mean = total[:, None] / WIDTH
    inverse_std = tl.rsqrt(tl.maximum(squares[:, None] / WIDTH - mean * mean, 0.0) + EPSILON)
    y = (
        tl.load(source + rows * WIDTH + columns).to(tl.float32) - pivot - mean
    ) * inverse_std * gain + shift
    mixed = tl.dot(token_shares(logits, TOKENS), y.to(tl.float16), y)
    tl.store(out + rows * WIDTH + columns, mixed.to(tl.float16), slots < TOKENS)
