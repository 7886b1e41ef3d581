"""Triton code that all kernels share.

SM is the GPU that a kernel is compiled for, or 0 in the interpreter. The interpreter cannot run
inline PTX, so each use of it has a plain Triton version, its twin. `gpu-check` compares the two.
"""

import triton
import triton.language as tl

# From 1024 to 2048, FP16 holds only integers. So adding ROUNDER and converting to FP16 rounds half
# to even, as ONNX does, and leaves the INT8 value in the low byte.
ROUNDER = tl.constexpr(1536.0)


@triton.jit
def await_inputs(early: tl.tensor, SM: tl.constexpr) -> None:
    """Waits for the previous launch, from SM 90. Before this, a program may read only constants."""
    if SM >= 90:
        tl.extra.cuda.gdc_wait()
        if early != 0:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def row_starts(
    rows: tl.tensor, TOKENS: tl.constexpr, ROW: tl.constexpr, IMAGE: tl.constexpr
) -> tl.tensor:
    """(ROWS, 1) offsets of rows numbered across the batch. ROW and IMAGE are the strides."""
    if IMAGE == TOKENS * ROW:
        return rows[:, None] * ROW
    else:
        return (rows // TOKENS * IMAGE + rows % TOKENS * ROW)[:, None]


@triton.jit
def in_parts(first: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Consecutive indices from `first`, as one tensor for each length in PARTS."""
    parts = ()
    for at in tl.static_range(len(PARTS)):
        parts += (first + tl.arange(0, PARTS[at]),)
        first += PARTS[at]
    return parts


@triton.jit
def gelu(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """The tanh form on FP16 pairs: h + h * tanh(x * (0.798 + 0.0357 * x^2)), with h = x / 2."""
    if SM > 0:
        return tl.inline_asm_elementwise(
            """{.reg .b32 a, b, c, t, h;
            mov.b32 a, 0x28912891; mov.b32 b, 0x3A623A62; mov.b32 c, 0x38003800;
            mul.f16x2 t, $1, $1; fma.rn.f16x2 t, t, a, b; mul.f16x2 t, t, $1;
            tanh.approx.f16x2 t, t; mul.f16x2 h, $1, c; fma.rn.f16x2 $0, h, t, h;}""",
            "=r,r", [x.to(tl.float16)], tl.float16, True, 2,
        )  # fmt: skip
    else:
        x = as_fp16(x)
        angle = as_fp16(as_fp16(as_fp16(x * x) * 0.035675048828125 + 0.7978515625) * x)
        return (x / 2 * as_fp16(1 - 2 / (tl.exp(2 * angle) + 1)) + x / 2).to(tl.float16)


@triton.jit
def add_products(
    total: tl.tensor,
    x0: tl.tensor,
    w0: tl.tensor,
    x1: tl.tensor,
    w1: tl.tensor,
    x2: tl.tensor,
    w2: tl.tensor,
    SM: tl.constexpr,
) -> tl.tensor:
    """`total + x0 * w0 + x1 * w1 + x2 * w2` on FP16 pairs, which Triton 3.9 would unpack."""
    if SM > 0:
        return tl.inline_asm_elementwise(
            """{.reg .b32 t;
            fma.rn.f16x2 t, $2, $3, $1; fma.rn.f16x2 t, $4, $5, t; fma.rn.f16x2 $0, $6, $7, t;}""",
            "=r,r,r,r,r,r,r,r", [total, x0, w0, x1, w1, x2, w2], tl.float16, True, 2,
        )  # fmt: skip
    else:
        total = as_fp16(x0.to(tl.float32) * w0 + total)
        total = as_fp16(x1.to(tl.float32) * w1 + total)
        return (x2.to(tl.float32) * w2 + total).to(tl.float16)


@triton.jit
def computed_once(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """Forces `x` to be computed in the layout that it was loaded in.

    Triton would otherwise compute it in a product's layout: byte by byte, and again in each warp.
    """
    if SM > 0:  # Triton leaves impure assembly in place, and ptxas then removes the move
        PACKED: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, PACKED)
    else:
        return x


@triton.jit
def as_fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def widened(x: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """INT8 as FP16, four at a time: each byte becomes the low bits of 1024. FP16 passes through."""
    if x.dtype == tl.int8 and SM > 0:
        return tl.inline_asm_elementwise(
            """{.reg .b32 t, p, q, offset;
            mov.b32 offset, 0x64806480; xor.b32 t, $2, 0x80808080;
            prmt.b32 p, t, 0x64646464, 0x4140; sub.f16x2 $0, p, offset;
            prmt.b32 q, t, 0x64646464, 0x4342; sub.f16x2 $1, q, offset;}""",
            "=r,=r,r", [x], tl.float16, True, 4,
        )  # fmt: skip
    else:
        return x.to(tl.float16)


@triton.jit
def as_stored(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Converts FP32 to `like`'s element type. Adding 1.5 * 2^23 rounds half to even, as in ONNX."""
    if like.dtype.element_ty == tl.int8:
        return (tl.clamp(x, -128.0, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return x.to(like.dtype.element_ty)


@triton.jit
def as_operand(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, like: tl.tensor, SM: tl.constexpr
) -> tl.tensor:
    """`x * gain + shift`, converted to `like`'s element type."""
    if like.dtype.element_ty == tl.int8:
        return clamped_int8(x * gain + (shift + ROUNDER), -128, SM)
    else:
        return (x * gain + shift).to(like.dtype.element_ty)


@triton.jit
def clamped_int8(steps: tl.tensor, LOWEST: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Converts FP32 values that include ROUNDER to INT8 in [LOWEST, 127], by way of FP16 pairs."""
    if SM > 0:
        lowest = tl.full(steps.shape, ROUNDER + LOWEST, tl.float16)
        return tl.inline_asm_elementwise(
            """{.reg .b32 hi, p, q;
            mov.b32 hi, 0x667F667F;
            max.f16x2 p, $1, $3; min.f16x2 p, p, hi; max.f16x2 q, $2, $4; min.f16x2 q, q, hi;
            prmt.b32 $0, p, q, 0x6420;}""",
            "=r,r,r,r,r", [steps.to(tl.float16), lowest], tl.int8, True, 4,
        )  # fmt: skip
    else:
        return (tl.clamp(as_fp16(steps), ROUNDER + LOWEST, ROUNDER + 127) - ROUNDER).to(tl.int8)


@triton.jit
def pairs_to_int8(x: tl.tensor, gain: tl.tensor, shift: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """`x * gain + shift` on FP16 pairs, rounded to INT8. `shift` must include ROUNDER."""
    if SM > 0:
        return tl.inline_asm_elementwise(
            """{.reg .b32 lo, hi, p, q;
            mov.b32 lo, 0x65806580; mov.b32 hi, 0x667F667F;
            fma.rn.f16x2 p, $1, $3, $5; max.f16x2 p, p, lo; min.f16x2 p, p, hi;
            fma.rn.f16x2 q, $2, $4, $6; max.f16x2 q, q, lo; min.f16x2 q, q, hi;
            prmt.b32 $0, p, q, 0x6420;}""",
            "=r,r,r,r,r,r,r", [x, tl.broadcast_to(gain, x.shape), tl.broadcast_to(shift, x.shape)],
            tl.int8, True, 4,
        )  # fmt: skip
    else:
        steps = as_fp16(x.to(tl.float32) * gain.to(tl.float32) + shift.to(tl.float32))
        return (tl.clamp(steps, ROUNDER - 128, ROUNDER + 127) - ROUNDER).to(tl.int8)


@triton.jit
def gain_and_shift(
    pair: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads `columns` from both rows of a (2, WIDTH) constant."""
    return tl.load(pair + columns)[None, :], tl.load(pair + WIDTH + columns)[None, :]
