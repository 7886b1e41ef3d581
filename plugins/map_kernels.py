"""Triton code that the tokenizer and the projector share. Maps are (positions, CHANNELS)."""

import triton
import triton.language as tl

SLOTS = tl.constexpr(16)  # tensor cores need 16 rows, so 8 tokens are padded and masked


@triton.jit
def token_logits(
    rows: tl.tensor,  # (POSITIONS,) pointers into the map
    filters: tl.tensor,  # (TOKENS, CHANNELS)
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """(POSITIONS, SLOTS) FP32. Chunks of channels keep shared memory small at any width."""
    step = tl.arange(0, STEP)
    tokens = tl.minimum(tl.arange(0, SLOTS), TOKENS - 1)
    logits = tl.zeros((rows.shape[0], SLOTS), tl.float32)
    for start in range(0, CHANNELS, STEP):
        chunk = tl.load(filters + tokens * CHANNELS + (start + step)[:, None]).to(tl.float16)
        logits = tl.dot(tl.load(rows[:, None] + start + step), chunk, logits)
    return logits
