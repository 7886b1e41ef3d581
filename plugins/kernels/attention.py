"""One head of attention for ROWS queries, in base 2: the queries hold the scale and log2(e).

Queries, keys and values are FP16, each with its own distance between rows. `out` is
(batch, ASKING, WIDTH) in the projection's type; `operand` is the (2, WIDTH) that makes it INT8.
"""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import as_stored, await_inputs, gain_and_shift, in_parts


@triton.jit
def attend_keys(
    asking: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    TOKENS: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    KEYS: tl.constexpr,
    LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    others = first + tl.arange(0, KEYS)
    rows = (tl.minimum(others, TOKENS - 1) if LAST else others)[:, None]
    logits = tl.dot(asking, tl.trans(tl.load(keys + rows * KEY_ROW)))
    if LAST:
        logits = tl.where(others < TOKENS, logits, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    shares, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    answers = tl.load(values + rows * VALUE_ROW)
    mixed = tl.dot(shares.to(tl.float16), answers, mixed * decay[:, None])
    return new_peak, total * decay + tl.sum(shares, 1), mixed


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
    if operand is not None:  # loaded only now: held from the start, it would cost occupancy
        gain, shift = gain_and_shift(operand, channels, WIDTH)
        mixed = mixed * gain + shift
    answers = as_stored(mixed, out)
    tl.store(out + (image * ASKING + tokens) * WIDTH + channels, answers, tokens < ASKING)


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
    """Online softmax. The last keys come first, as a short block, so the loop needs no mask."""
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
    KEY_PARTS: tl.constexpr,  # powers of two, of which only the last may pass TOKENS
) -> None:
    """All of a row's logits stay in registers, so its peak is known and nothing is scaled again."""
    image, channels = tl.program_id(2), tl.program_id(1) * HEAD + tl.arange(0, HEAD)
    tokens, others = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], in_parts(0, KEY_PARTS)
    await_inputs(early, SM)
    queries += image * QUERY_IMAGE + channels[None, :]
    keys += image * TOKENS * KEY_ROW + channels[None, :]
    values += image * TOKENS * VALUE_ROW + channels[None, :]
    asking = tl.load(queries + tl.minimum(tokens, ASKING - 1) * QUERY_ROW)
    peak, rows, logits = tl.full((ROWS,), float("-inf"), tl.float32), (), ()
    for part in tl.static_range(len(KEY_PARTS)):
        rows += (tl.minimum(others[part], TOKENS - 1)[:, None],)
        own = tl.dot(asking, tl.trans(tl.load(keys + rows[part] * KEY_ROW)))
        if part == len(KEY_PARTS) - 1:
            own = tl.where(others[part] < TOKENS, own, float("-inf"))
        peak = tl.maximum(peak, tl.max(own, 1))
        logits += (own,)
    mixed, total = tl.zeros((ROWS, HEAD), tl.float32), tl.zeros((ROWS,), tl.float32)
    for part in tl.static_range(len(KEY_PARTS)):
        shares = tl.exp2(logits[part] - peak[:, None])
        total += tl.sum(shares, 1)
        mixed = tl.dot(shares.to(tl.float16), tl.load(values + rows[part] * VALUE_ROW), mixed)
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
    """All keys at once, for an idle GPU. Transposed, so that the warps share out the keys."""
    image, channels = tl.program_id(2), tl.program_id(1) * HEAD + tl.arange(0, HEAD)
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    others = tl.arange(0, KEYS)[:, None]
    if operand is not None:
        gain, shift = tl.load(operand + channels), tl.load(operand + WIDTH + channels)
    await_inputs(early, SM)
    queries += image * QUERY_IMAGE + channels[:, None]
    asking = tl.load(queries + tl.minimum(tokens, ASKING - 1) * QUERY_ROW)
    rows, real = image * TOKENS + others, others < TOKENS
    asked = tl.load(keys + rows * KEY_ROW + channels[None, :], real, 0.0)
    answers = tl.load(values + rows * VALUE_ROW + channels[None, :], real, 0.0)
    logits = tl.where(real, tl.dot(asked, asking), float("-inf"))
    shares = tl.exp2(logits - tl.max(logits, 0)[None, :])
    mixed = tl.dot(tl.trans(answers), shares.to(tl.float16)) * (1 / tl.sum(shares, 0))[None, :]
    if operand is not None:
        mixed = mixed * gain[:, None] + shift[:, None]
    places = out + (image * ASKING + tokens) * WIDTH + channels[:, None]
    tl.store(places, as_stored(mixed, out), tokens < ASKING)
