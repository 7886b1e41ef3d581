"""Resizes and tints a BGR or BGRx frame of any size, with tables from `cuda.frames.tables`.

Frames are moved as 32-bit words, whose bytes are picked apart by inline PTX. So these kernels run
only on a GPU, and not in the interpreter.
"""

import triton
import triton.language as tl

UNLABELLED = tl.constexpr(255)


@triton.jit
def pick_bytes(a: tl.tensor, b: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """Each hexadecimal digit of `choice` picks a byte: 0 to 3 are a's, and 4 to 7 are b's."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, choice], tl.int32, True, 1
    )


@triton.jit
def add_pixels(
    sums: tl.tuple, a: tl.tensor, b: tl.tensor, weights: tl.tensor, PICKS: tl.constexpr
) -> tl.tuple:
    """Multiplies two pixels by two INT16 weights, and adds them to the blue, green and red sums.

    PICKS[0] selects the pixels' blue and green bytes from `a` and `b`, and PICKS[1] the red ones.
    """
    blues_and_greens = pick_bytes(a, b, tl.full(a.shape, PICKS[0], tl.int32))
    reds = pick_bytes(a, b, tl.full(a.shape, PICKS[1], tl.int32))
    return tl.inline_asm_elementwise(
        """dp2a.lo.s32.u32 $0, $3, $4, $6;
        dp2a.hi.s32.u32 $1, $3, $4, $7;
        dp2a.lo.s32.u32 $2, $3, $5, $8;""",
        "=&r,=&r,=&r,r,r,r,r,r,r",
        [weights, blues_and_greens, reds, sums[0], sums[1], sums[2]],
        (tl.int32, tl.int32, tl.int32), True, 1,
    )  # fmt: skip


@triton.jit
def filter_line(
    words: tl.tensor,  # pointers to the word in which each output's first pixel starts
    skip: tl.tensor,  # the bytes of that word before the pixel
    pairs: tl.tensor,  # pointers to the first two weights; each next pair is `outputs` further
    outputs: tl.tensor,
    fours: tl.tensor,  # the number of groups of four taps
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    zeros = tl.zeros(words.shape, tl.int32)
    sums, aligning = (zeros, zeros, zeros), 0x3210 + 0x1111 * skip
    for _ in tl.range(fours, loop_unroll_factor=1):
        w0, w1, w2, w3 = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
        first, second = tl.load(pairs), tl.load(pairs + outputs)
        if CHANNELS == 4:
            sums = add_pixels(sums, w0, w1, first, (0x5140, 0x62))
            sums = add_pixels(sums, w2, w3, second, (0x5140, 0x62))
        else:  # four pixels in three words: BGRB, GRBG and RBGR
            w0, w1 = pick_bytes(w0, w1, aligning), pick_bytes(w1, w2, aligning)
            sums = add_pixels(sums, w0, w1, first, (0x4130, 0x52))
            sums = add_pixels(sums, w1, pick_bytes(w2, w3, aligning), second, (0x6352, 0x74))
        words += CHANNELS
        pairs += 2 * outputs
    return sums


@triton.jit
def resize(
    source: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,  # BGR
    SM: tl.constexpr,
    HEADER: tl.constexpr,
    BITS: tl.constexpr,  # fractional bits in a weight
    PIXELS: tl.constexpr,
) -> None:
    """A separable filter, in fixed point. A program writes PIXELS pixels of one line.

    After its header, the table holds: the first source line of each output line, (taps, lines)
    weights, the first source column of each output column, and (taps / 2, columns) weight pairs.
    """
    lines, columns = tl.load(table), tl.load(table + 1)
    taps_down, fours = tl.load(table + 2), tl.load(table + 3)
    pitch, channels, out_pitch = tl.load(table + 4) // 4, tl.load(table + 5), tl.load(table + 6)
    kept_bits = tl.load(table + 7)  # a bit mask, applied to each line's weighted sum
    line, wanted = tl.program_id(1), tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    down = table + HEADER + line
    across = table + HEADER + (1 + taps_down) * lines + tl.minimum(wanted, columns - 1)
    first_byte = tl.load(across) * channels
    words, skip = source + tl.load(down) * pitch + (first_byte >> 2), first_byte & 3
    # Each line's sums lose DROPPED bits so that the totals fit INT32. Totals start at 0.5 to round.
    DROPPED: tl.constexpr = 7
    blue = tl.full((PIXELS,), 1 << (2 * BITS - DROPPED - 1), tl.int32)
    green, red = blue, blue
    for _ in range(taps_down):
        down += lines
        weight = tl.load(down)
        if channels == 4:
            sums = filter_line(words, skip, across + columns, columns, fours, 4)
        else:
            sums = filter_line(words, skip, across + columns, columns, fours, 3)
        blue += (sums[0] >> DROPPED) * weight & kept_bits
        green += (sums[1] >> DROPPED) * weight & kept_bits
        red += (sums[2] >> DROPPED) * weight & kept_bits
        words += pitch
    totals = (blue, green, red)
    for colour in tl.static_range(3):
        level = tl.minimum(tl.maximum(totals[colour] >> (2 * BITS - DROPPED), 0), 255)
        tl.store(out + line * out_pitch + 3 * wanted + colour, level.to(tl.uint8), wanted < columns)


@triton.jit
def colour_at(
    classes: tl.tensor,
    class_bytes: tl.tensor,
    confidence: tl.tensor,
    least: tl.tensor,
    colours: tl.tensor,
    places: tl.tensor,
) -> tl.tensor:
    which = tl.load(classes + places * class_bytes).to(tl.int32)  # an INT32's low byte comes first
    if least > 0:
        which = tl.where(tl.load(confidence + places).to(tl.float32) < least, UNLABELLED, which)
    return tl.load(colours + which)


@triton.jit
def blended(under: tl.tensor, over: tl.tensor, opacity: tl.tensor) -> tl.tensor:
    """Blends four bytes at once, as two words of 16-bit lanes. `opacity` is in 256ths."""
    LANES: tl.constexpr = 0x00FF00FF
    even = (under & LANES) * (256 - opacity) + ((over & LANES) * opacity + 0x00800080)
    odd = (under >> 8 & LANES) * (256 - opacity) + ((over >> 8 & LANES) * opacity + 0x00800080)
    return pick_bytes(even, odd, tl.full(even.shape, 0x7351, tl.int32))


@triton.jit
def tint(
    frame: tl.tensor,
    table: tl.tensor,
    classes: tl.tensor,  # `classes` and `confidence` have the network's resolution
    confidence: tl.tensor,  # read only if the paint has a threshold
    paint: tl.tensor,
    out: tl.tensor,  # BGR
    SM: tl.constexpr,
    HEADER: tl.constexpr,
    WORDS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """A program writes WORDS words of each line in a run: up to LINES lines on one mask line.

    After its header, the table holds each run's first line, line count and offset in the mask.
    Then, for each word, it holds the mask columns of the word's two pixels.
    """
    runs, words, frame_words = tl.load(table), tl.load(table + 1), tl.load(table + 2)
    channels, class_bytes = tl.load(table + 3), tl.load(table + 4)
    opacity, least = tl.load(paint), tl.load(paint + 1).to(tl.float32, bitcast=True)
    run, wanted = table + HEADER + tl.program_id(1), tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    first, count, mask_line = tl.load(run), tl.load(run + runs), tl.load(run + 2 * runs)
    word = tl.minimum(wanted, words - 1)
    under_word = tl.load(table + HEADER + 3 * runs + word)
    left, right = mask_line + (under_word & 0xFFFF), mask_line + (under_word >> 16)
    left = colour_at(classes, class_bytes, confidence, least, paint + HEADER, left)
    right = colour_at(classes, class_bytes, confidence, least, paint + HEADER, right)
    # An output word is BGRB, GRBG or RBGR of two BGRx pixels. A colour's x byte marks it as shown.
    phase = word % 3
    picks = tl.where(phase == 0, 0x4210, tl.where(phase == 1, 0x5421, 0x6542))
    shown = pick_bytes(left, right, picks | 0x3333)
    colours = pick_bytes(left, right, picks) & shown
    is_bgr = channels == 3
    sources = frame + first * frame_words + tl.where(is_bgr, word, word + word // 3)
    picks = tl.where(is_bgr, 0x3210, picks)
    levels = ()
    for line in tl.static_range(LINES):  # loads first, so that all are in flight at once
        a, b = tl.load(sources, line < count), tl.load(sources + 1, (line < count) & ~is_bgr)
        levels += (pick_bytes(a, b, picks),)
        sources += frame_words
    out += first * words + wanted
    for line in tl.static_range(LINES):
        if line < count:
            tinted = blended(levels[line], colours | levels[line] & ~shown, opacity)
            tl.store(out + line * words, tinted, wanted < words)
