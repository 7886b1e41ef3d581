"""A 3x3 convolution with stride 1 that slides down the map, with its weights in registers."""

import triton
import triton.language as tl

from tokenrt.plugins.kernels.elementwise import await_inputs
from tokenrt.plugins.kernels.epilogue import finished, zero_sums


@triton.jit
def add_line(sums: tl.tensor, pixels: tl.tuple, taps: tl.tuple, LINE: tl.constexpr) -> tl.tensor:
    """Adds one line of the window: the left, centre and right pixels, each times its tap."""
    for across in tl.static_range(3):
        sums = tl.dot(pixels[across], taps[3 * LINE + across], sums, out_dtype=sums.dtype)
    return sums


@triton.jit
def slide(
    source: tl.tensor,  # (batch, HEIGHT, WIDTH, CHANNELS)
    weight: tl.tensor,  # (N, 3, 3, CHANNELS)
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,  # (batch, HEIGHT, WIDTH, N) like `out`, or None
    residual_gain: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    N: tl.constexpr,
    RELU: tl.constexpr,
    ACROSS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program computes a strip ACROSS pixels wide and LINES lines long.

    Each source line is loaded once for the three output lines that use it. So a pixel is loaded
    three times, where `convolve` loads it nine times.
    """
    STRIPS: tl.constexpr = (WIDTH + ACROSS - 1) // ACROSS
    columns, channels = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, CHANNELS)
    top = tl.program_id(1) // STRIPS * LINES
    x = tl.program_id(1) % STRIPS * ACROSS + tl.arange(0, ACROSS)[:, None]
    weight += columns[None, :] * (9 * CHANNELS) + channels[:, None]
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(weight + tap * CHANNELS),)
    scales = None if scale is None else tl.load(scale + columns)[None, :]
    biases = tl.load(bias + columns)[None, :]
    first_line = tl.program_id(2) * HEIGHT * WIDTH + x
    source += first_line * CHANNELS + channels[None, :]
    targets = first_line * N + columns[None, :]
    zeros = zero_sums(weight, ACROSS, COLUMNS)
    above, here = zeros, zeros  # the sums so far of the output's lines y - 1 and y
    await_inputs(early, SM)
    for y in range(top - 1, tl.minimum(top + LINES, HEIGHT) + 1):
        line, ys = source + y * (WIDTH * CHANNELS), y + 0 * x  # the interpreter needs a tensor
        is_line = (ys >= 0) & (ys < HEIGHT)
        pixels = (
            tl.load(line - CHANNELS, is_line & (x > 0) & (x < WIDTH), 0),
            tl.load(line, is_line & (x < WIDTH), 0),
            tl.load(line + CHANNELS, is_line & (x < WIDTH - 1), 0),
        )
        places, real = targets + (y - 1) * (WIDTH * N), (ys > top) & (x < WIDTH)
        added = None if residual is None else tl.load(residual + places, real, 0)
        done = add_line(above, pixels, taps, 2)
        above, here = add_line(here, pixels, taps, 1), add_line(zeros, pixels, taps, 0)
        values = finished(
            done, scales, biases, None, added, residual_gain, None, columns, out, False, RELU, N, SM
        )
        tl.store(out + places, values, real)
