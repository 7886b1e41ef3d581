"""Triton code that the tokenizer and the projector share. Maps are (positions, CHANNELS)."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import widened

SLOTS = tl.constexpr(16)  # tensor cores need 16 rows, so 8 tokens are padded and masked


@triton.jit
def token_logits(
    rows: tl.tensor,  # (POSITIONS,) pointers into the map
    filters: tl.tensor,  # (TOKENS, CHANNELS), in rows that are FILTER_ROW apart
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTER_ROW: tl.constexpr,
    STEP: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Returns (POSITIONS, SLOTS) FP32. It reads STEP channels at a time, to bound shared memory."""
    step = tl.arange(0, STEP)
    tokens = tl.minimum(tl.arange(0, SLOTS), TOKENS - 1)
    logits = tl.zeros((rows.shape[0], SLOTS), tl.float32)
    for start in range(0, CHANNELS, STEP):
        chunk = tl.load(filters + tokens * FILTER_ROW + (start + step)[:, None]).to(tl.float16)
        logits = tl.dot(widened(tl.load(rows[:, None] + start + step), SM), chunk, logits)
    return logits


@triton.jit
def token_shares(logits: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Each row's softmax over its first TOKENS columns, in FP16."""
    logits = tl.where(tl.arange(0, logits.shape[1]) < TOKENS, logits, float("-inf"))
    shares = tl.exp(logits - tl.max(logits, 1)[:, None])
    return (shares * (1 / tl.sum(shares, 1))[:, None]).to(tl.float16)
