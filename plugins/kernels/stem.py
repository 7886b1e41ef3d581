"""The stem's kernels: rearranging pixels, max pooling, and a convolution fused with the pooling."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import as_operand, await_inputs, gain_and_shift
from tokenrt.plugins.kernels.epilogue import finished, zero_sums


@triton.jit
def side_by_side(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Stacks four tensors as [[a, b], [c, d]] along two new last axes."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def lay_out_pixels(
    images: tl.tensor,  # (batch, HEIGHT, WIDTH, 3) uint8
    operand: tl.tensor,  # (2, 4): the gain and shift from a byte to the stem's operand
    out: tl.tensor,  # (batch, HEIGHT / 2 + 3, WIDTH / 2 + 3, 16)
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Pads the image by 3, and stores each 2x2 block as 16 channels: 3 colours and a 0 per pixel.

    The 7x7 convolution with stride 2 then becomes 4x4 with stride 1, which suits tensor cores.
    """
    DOWN: tl.constexpr = HEIGHT // 2 + 3
    ACROSS: tl.constexpr = WIDTH // 2 + 3
    blocks = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    top, left = blocks // ACROSS % DOWN * 2 - 3, blocks % ACROSS * 2 - 3
    corners = images + ((blocks // (DOWN * ACROSS) * HEIGHT + top) * WIDTH + left) * 3
    real, colours = blocks < batch * DOWN * ACROSS, tl.arange(0, 4)
    gain, shift = gain_and_shift(operand, colours, 4)
    await_inputs(early, SM)
    pixels = ()
    for at in tl.static_range(4):
        y, x = top + at // 2, left + at % 2
        inside = real & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
        first = corners + (at // 2 * WIDTH + at % 2) * 3
        levels = side_by_side(
            tl.load(first, inside, 0).to(tl.float32),
            tl.load(first + 1, inside, 0).to(tl.float32),
            tl.load(first + 2, inside, 0).to(tl.float32),
            tl.zeros((ROWS,), tl.float32),
        ).reshape(ROWS, 4)
        pixels += (as_operand(levels, gain, tl.where(inside[:, None], shift, 0.0), out, SM),)
    block = side_by_side(pixels[0], pixels[1], pixels[2], pixels[3]).reshape(ROWS, 4, 4)
    places = out + blocks[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(places, block.permute(0, 2, 1).reshape(ROWS, 16), real[:, None])


@triton.jit
def max_pool(
    source: tl.tensor,  # (batch, HEIGHT, WIDTH, CHANNELS)
    out: tl.tensor,
    batch: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """3x3 max pooling with stride 2, on even sides. Indices are clamped in place of padding."""
    count = batch * (HEIGHT // 2) * (WIDTH // 2)
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, channels = tl.minimum(wanted, count - 1), tl.arange(0, CHANNELS)[None, :]
    x, line = rows % (WIDTH // 2) * 2, rows // (WIDTH // 2) * 2
    await_inputs(early, SM)
    best = tl.load(source + (line * WIDTH + x) * CHANNELS + channels)
    for tap in tl.static_range(9):
        if tap != 4:
            y = tl.maximum(line + tap // 3 - 1, line - line % HEIGHT)
            pixels = y * WIDTH + tl.maximum(x + tap % 3 - 1, 0)
            best = tl.maximum(best, tl.load(source + pixels * CHANNELS + channels))
    tl.store(out + rows * CHANNELS + channels, best, wanted < count)


@triton.jit
def convolve_line(
    windows: tl.tensor,  # (ACROSS, 64) pointers to the first line of each window
    taps: tl.tuple,
    LINE: tl.constexpr,  # elements from one line of blocks to the next
) -> tl.tensor:
    sums = zero_sums(windows, windows.shape[0], taps[0].shape[1])
    for down in tl.static_range(4):
        sums = tl.dot(tl.load(windows + down * LINE), taps[down], sums, out_dtype=sums.dtype)
    return sums


@triton.jit
def convolve_and_pool(
    source: tl.tensor,  # (batch, HEIGHT + 3, WIDTH + 3, 16), from `lay_out_pixels`
    weight: tl.tensor,  # (N, 4, 4, 16)
    scale: tl.tensor,  # positive, or None
    bias: tl.tensor,
    out: tl.tensor,  # (batch, HEIGHT / 2, WIDTH / 2, N)
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,  # HEIGHT and WIDTH are those of the convolution's output
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    RELU: tl.constexpr,
    ACROSS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The stem's convolution and `max_pool`, without storing the map between them.

    It pools the raw sums, so only a quarter of them are scaled and rounded. A program computes
    LINES pooled lines of a strip. The strip's first pixel is not stored: it only supplies the left
    edge of the second pixel's window.
    """
    STRIPS: tl.constexpr = (WIDTH // 2 + ACROSS - 2) // (ACROSS - 1)
    LINE: tl.constexpr = (WIDTH + 3) * 16
    columns, run = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, 64)
    image, top = tl.program_id(2), tl.program_id(1) // STRIPS * LINES
    slots = tl.arange(0, ACROSS)[:, None]
    x = tl.program_id(1) % STRIPS * (ACROSS - 1) + slots - 1
    taps = ()
    for down in tl.static_range(4):
        taps += (tl.load(weight + columns[None, :] * 256 + down * 64 + run[:, None]),)
    scales = None if scale is None else tl.load(scale + columns)[None, :]
    biases = tl.load(bias + columns)[None, :]
    # Pooled pixel x covers the map's 2x - 1, 2x and 2x + 1. Clamping takes the place of padding.
    source += image * (HEIGHT + 3) * LINE + run[None, :]
    evens = source + tl.minimum(tl.maximum(2 * x, 0), WIDTH - 1) * 16
    odds = source + tl.minimum(tl.maximum(2 * x + 1, 0), WIDTH - 1) * 16
    to_the_left = tl.broadcast_to(tl.maximum(slots - 1, 0), (ACROSS, COLUMNS))
    out += (image * (HEIGHT // 2) * (WIDTH // 2) + x) * N + columns[None, :]
    await_inputs(early, SM)
    above = tl.maximum(2 * top - 1, 0) * LINE
    even, odd = convolve_line(evens + above, taps, LINE), convolve_line(odds + above, taps, LINE)
    for y in range(top, tl.minimum(top + LINES, HEIGHT // 2)):
        middle, below = 2 * y * LINE, (2 * y + 1) * LINE
        best_even = tl.maximum(even, convolve_line(evens + middle, taps, LINE))
        best_odd = tl.maximum(odd, convolve_line(odds + middle, taps, LINE))
        even = convolve_line(evens + below, taps, LINE)
        odd = convolve_line(odds + below, taps, LINE)
        best_even, best_odd = tl.maximum(best_even, even), tl.maximum(best_odd, odd)
        best = tl.maximum(tl.maximum(best_even, best_odd), tl.gather(best_odd, to_the_left, 0))
        values = finished(
            best, scales, biases, None, None, None, None, columns, out, False, RELU, N, SM
        )
        tl.store(out + y * (WIDTH // 2 * N), values, (slots > 0) & (x < WIDTH // 2))
