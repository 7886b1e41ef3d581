"""The tokenizer: spans of a map are pooled by online softmax, then merged.

One launch handles up to four maps. A constant that is a tuple has an entry for each map. One named
`..._ENDS` starts with 0, and then gives where each map's part of a shared axis ends.
"""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import await_inputs, computed_once, widened
from tokenrt.plugins.kernels.maps import SLOTS, token_logits


@triton.jit
def pool_span(
    features: tl.tensor,  # one image's (POSITIONS, CHANNELS): FP16, or INT8
    filters: tl.tensor,
    pooled: tl.tensor,  # (spans, TOKENS, CHANNELS), not yet divided by the softmax's total
    moments: tl.tensor,  # (spans, 2, TOKENS): each span's largest logit and sum of exponentials
    program: tl.tensor,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FILTER_ROW: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    span, first_column = program // (CHANNELS // COLUMNS), program % (CHANNELS // COLUMNS) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    peak = tl.full((SLOTS,), float("-inf"), tl.float32)
    total = tl.zeros((SLOTS,), tl.float32)
    sums = tl.zeros((SLOTS, COLUMNS), tl.float32)
    for first in range(0, SPAN, ROWS):  # a span starts inside the map, so `peak` becomes finite
        positions = span * SPAN + first + tl.arange(0, ROWS)
        rows = features + tl.minimum(positions, POSITIONS - 1) * CHANNELS
        logits = token_logits(rows, filters, TOKENS, CHANNELS, FILTER_ROW, STEP, SM)
        logits = tl.where(positions[:, None] < POSITIONS, logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        shares, decay = tl.exp(logits - new_peak).to(tl.float16), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(shares.to(tl.float32), 0)
        values = tl.load(rows[:, None] + columns)
        if values.dtype == tl.int8:
            values = computed_once(widened(values, SM), SM)
        sums = tl.dot(tl.trans(shares), values, sums * decay[:, None])
        peak = new_peak
    tokens, place = tl.arange(0, SLOTS), span * TOKENS
    places = pooled + (place + tokens[:, None]) * CHANNELS + columns
    tl.store(places, sums, tokens[:, None] < TOKENS)
    if first_column == 0:
        tl.store(moments + 2 * place + tokens, peak, tokens < TOKENS)
        tl.store(moments + 2 * place + TOKENS + tokens, total, tokens < TOKENS)


@triton.jit
def pool_spans(
    map0: tl.tensor,
    map1: tl.tensor,
    map2: tl.tensor,
    map3: tl.tensor,
    filters: tl.tensor,  # (TOKENS, all maps' channels)
    pooled: tl.tensor,
    moments: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    MAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNEL_ENDS: tl.constexpr,
    POOLED_ENDS: tl.constexpr,
    MOMENT_ENDS: tl.constexpr,
    PROGRAM_ENDS: tl.constexpr,
    POSITIONS: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    FILTER_IMAGE: tl.constexpr,  # 0 when all images share them
    FILTER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    await_inputs(early, SM)
    image, program, maps = tl.program_id(2), tl.program_id(0), (map0, map1, map2, map3)
    for at in tl.static_range(MAPS):
        if (program >= PROGRAM_ENDS[at]) & (program < PROGRAM_ENDS[at + 1]):
            pool_span(
                maps[at] + image * (POSITIONS[at] * (CHANNEL_ENDS[at + 1] - CHANNEL_ENDS[at])),
                filters + image * FILTER_IMAGE + CHANNEL_ENDS[at],
                pooled + image * POOLED_ENDS[MAPS] + POOLED_ENDS[at],
                moments + image * MOMENT_ENDS[MAPS] + MOMENT_ENDS[at],
                program - PROGRAM_ENDS[at],
                POSITIONS[at], CHANNEL_ENDS[at + 1] - CHANNEL_ENDS[at], TOKENS, FILTER_ROW,
                SPAN[at], ROWS, COLUMNS[at], STEP, SM,
            )  # fmt: skip


@triton.jit
def merged(
    pooled: tl.tensor,  # (COLUMNS,) pointers into one token's row of the first span
    moments: tl.tensor,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED_SPANS: tl.constexpr,
) -> tl.tensor:
    spans = tl.arange(0, PADDED_SPANS)
    real, places = spans < SPANS, spans * TOKENS
    peaks = tl.load(moments + 2 * places, real, float("-inf"))
    weights = tl.exp(peaks - tl.max(peaks))
    weights /= tl.sum(weights * tl.load(moments + 2 * places + TOKENS, real, 0.0))
    sums = tl.load(pooled[None, :] + places[:, None] * CHANNELS, real[:, None], 0.0)
    return tl.sum(sums * weights[:, None], 0)


@triton.jit
def merge_spans(
    pooled: tl.tensor,
    moments: tl.tensor,
    output: tl.tensor,  # (batch, MAPS * TOKENS, WIDTH): 0 outside each map's own columns
    early: tl.tensor,
    SM: tl.constexpr,
    MAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNEL_ENDS: tl.constexpr,
    POOLED_ENDS: tl.constexpr,
    MOMENT_ENDS: tl.constexpr,
    SPANS: tl.constexpr,
    PADDED_SPANS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs(early, SM)
    image, token, first = tl.program_id(2), tl.program_id(1), tl.program_id(0) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    for at in tl.static_range(MAPS):
        row = tl.zeros((COLUMNS,), tl.float32)
        if (first >= CHANNEL_ENDS[at]) & (first < CHANNEL_ENDS[at + 1]):
            start = image * POOLED_ENDS[MAPS] + (POOLED_ENDS[at] - CHANNEL_ENDS[at])
            row = merged(
                pooled + start + token * (CHANNEL_ENDS[at + 1] - CHANNEL_ENDS[at]) + columns,
                moments + image * MOMENT_ENDS[MAPS] + MOMENT_ENDS[at] + token,
                TOKENS, CHANNEL_ENDS[at + 1] - CHANNEL_ENDS[at], SPANS[at], PADDED_SPANS[at],
            )  # fmt: skip
        places = output + ((image * MAPS + at) * TOKENS + token) * WIDTH + columns
        tl.store(places, row.to(tl.float16))
