"""Attention kernels. A program computes one head for ROWS of an image's ASKING queries.

The softmax uses exp2, so the queries come multiplied by the scale and by log2(e). Queries, keys and
values are FP16, each with its own row stride. `out` is (batch, ASKING, WIDTH) in the projection's
input type. If that is INT8, `operand` is the (2, WIDTH) gain and shift that quantise the result.
"""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import as_stored, await_inputs, gain_and_shift, in_parts


@triton.jit
def attend_keys(
    asking: tl.tensor,  # (ROWS, HEAD) queries
    keys: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    peak: tl.tensor,  # each row's running maximum of the logits
    total: tl.tensor,  # each row's running softmax denominator
    mixed: tl.tensor,  # (ROWS, HEAD) running weighted sum of the values
    TOKENS: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    KEYS: tl.constexpr,
    LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    key_at = first + tl.arange(0, KEYS)
    rows = (tl.minimum(key_at, TOKENS - 1) if LAST else key_at)[:, None]
    logits = tl.dot(asking, tl.trans(tl.load(keys + rows * KEY_ROW)))
    if LAST:
        logits = tl.where(key_at < TOKENS, logits, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    probs, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    value_tile = tl.load(values + rows * VALUE_ROW)
    mixed = tl.dot(probs.to(tl.float16), value_tile, mixed * decay[:, None])
    return new_peak, total * decay + tl.sum(probs, 1), mixed


@triton.jit
def store_answers(
    mixed: tl.tensor,  # (ROWS, HEAD), not yet divided by `total`
    total: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    image: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    ASKING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    mixed *= (1 / total)[:, None]
    if operand is not None:  # loaded late, since holding it throughout would lower occupancy
        gain, shift = gain_and_shift(operand, channels, WIDTH)
        mixed = mixed * gain + shift
    result = as_stored(mixed, out)
    tl.store(out + (image * ASKING + tokens) * WIDTH + channels, result, tokens < ASKING)


@triton.jit
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    ASKING: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    QUERY_IMAGE: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Online softmax. The last block of keys runs first, so the loop needs no mask."""
    image, channels = tl.program_id(2), tl.program_id(1) * HEAD + tl.arange(0, HEAD)
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    await_inputs(early, SM)
    queries += image * QUERY_IMAGE + channels[None, :]
    keys += image * TOKENS * KEY_ROW + channels[None, :]
    values += image * TOKENS * VALUE_ROW + channels[None, :]
    asking = tl.load(queries + tl.minimum(tokens, ASKING - 1) * QUERY_ROW)
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, HEAD), tl.float32)
    WHOLE: tl.constexpr = (TOKENS - 1) // KEYS * KEYS
    peak, total, mixed = attend_keys(
        asking, keys, values, WHOLE, peak, total, mixed, TOKENS, KEY_ROW, VALUE_ROW, TAIL, True
    )
    for first in range(0, WHOLE, KEYS):
        peak, total, mixed = attend_keys(
            asking, keys, values, first, peak, total, mixed, TOKENS, KEY_ROW, VALUE_ROW, KEYS, False
        )
    store_answers(mixed, total, operand, out, image, tokens, channels, ASKING, WIDTH)


@triton.jit
def attend_in_parts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    ASKING: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    QUERY_IMAGE: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_PARTS: tl.constexpr,  # powers of two, of which only the last may extend past TOKENS
) -> None:
    """Keeps all of a row's logits in registers, so the softmax needs no online rescaling."""
    image, channels = tl.program_id(2), tl.program_id(1) * HEAD + tl.arange(0, HEAD)
    tokens, key_at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], in_parts(0, KEY_PARTS)
    await_inputs(early, SM)
    queries += image * QUERY_IMAGE + channels[None, :]
    keys += image * TOKENS * KEY_ROW + channels[None, :]
    values += image * TOKENS * VALUE_ROW + channels[None, :]
    asking = tl.load(queries + tl.minimum(tokens, ASKING - 1) * QUERY_ROW)
    peak, rows, logits = tl.full((ROWS,), float("-inf"), tl.float32), (), ()
    for part in tl.static_range(len(KEY_PARTS)):
        rows += (tl.minimum(key_at[part], TOKENS - 1)[:, None],)
        part_logits = tl.dot(asking, tl.trans(tl.load(keys + rows[part] * KEY_ROW)))
        if part == len(KEY_PARTS) - 1:
            part_logits = tl.where(key_at[part] < TOKENS, part_logits, float("-inf"))
        peak = tl.maximum(peak, tl.max(part_logits, 1))
        logits += (part_logits,)
    mixed, total = tl.zeros((ROWS, HEAD), tl.float32), tl.zeros((ROWS,), tl.float32)
    for part in tl.static_range(len(KEY_PARTS)):
        probs = tl.exp2(logits[part] - peak[:, None])
        total += tl.sum(probs, 1)
        mixed = tl.dot(probs.to(tl.float16), tl.load(values + rows[part] * VALUE_ROW), mixed)
    store_answers(mixed, total, operand, out, image, tokens, channels, ASKING, WIDTH)


@triton.jit
def attend_once(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    ASKING: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    QUERY_IMAGE: tl.constexpr,
    QUERY_ROW: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """All keys at once, for an idle GPU. It is transposed, so that the warps split the keys."""
    image, channels = tl.program_id(2), tl.program_id(1) * HEAD + tl.arange(0, HEAD)
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    key_at = tl.arange(0, KEYS)[:, None]
    if operand is not None:
        gain, shift = tl.load(operand + channels), tl.load(operand + WIDTH + channels)
    await_inputs(early, SM)
    queries += image * QUERY_IMAGE + channels[:, None]
    asking = tl.load(queries + tl.minimum(tokens, ASKING - 1) * QUERY_ROW)
    rows, real = image * TOKENS + key_at, key_at < TOKENS
    key_tile = tl.load(keys + rows * KEY_ROW + channels[None, :], real, 0.0)
    value_tile = tl.load(values + rows * VALUE_ROW + channels[None, :], real, 0.0)
    logits = tl.where(real, tl.dot(key_tile, asking), float("-inf"))
    probs = tl.exp2(logits - tl.max(logits, 0)[None, :])
    mixed = tl.dot(tl.trans(value_tile), probs.to(tl.float16)) * (1 / tl.sum(probs, 0))[None, :]
    if operand is not None:
        mixed = mixed * gain[:, None] + shift[:, None]
    places = out + (image * ASKING + tokens) * WIDTH + channels[:, None]
    tl.store(places, as_stored(mixed, out), tokens < ASKING)
