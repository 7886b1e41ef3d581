"""The projector, in one launch over the map."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import await_inputs
from tokenrt.plugins.kernels.maps import SLOTS, token_logits, token_shares


@triton.jit
def project_tokens(
    features: tl.tensor,  # (batch, POSITIONS, CHANNELS), as `output` is
    keys: tl.tensor,  # (batch, TOKENS, CHANNELS), as `values` is
    values: tl.tensor,
    bias: tl.tensor,  # (batch, TOKENS), or None
    output: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_IMAGE: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_IMAGE: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    await_inputs(early, SM)
    image = tl.program_id(2).to(tl.int64)
    features += image * POSITIONS * CHANNELS
    output += image * POSITIONS * CHANNELS
    positions = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(positions, POSITIONS - 1) * CHANNELS
    slots = tl.arange(0, SLOTS)
    tokens = tl.minimum(slots, TOKENS - 1)
    logits = token_logits(
        features + rows, keys + image * KEY_IMAGE, TOKENS, CHANNELS, KEY_ROW, STEP, SM
    )
    if bias is not None:
        logits += tl.load(bias + image * TOKENS + tokens).to(tl.float32)
    shares = token_shares(logits, TOKENS)
    for start in range(0, CHANNELS, STEP):  # the second read of these rows comes from cache
        columns = start + tl.arange(0, STEP)
        update = tl.dot(
            shares, tl.load(values + image * VALUE_IMAGE + tokens[:, None] * VALUE_ROW + columns)
        )
        places = rows[:, None] + columns
        update += tl.load(features + places).to(tl.float32)
        tl.store(output + places, update.to(tl.float16), positions[:, None] < POSITIONS)
