"""Rotary position embedding. Each pair (u, v) is (x[i], x[i + width / 2]), or (x[2i], x[2i + 1]) when interleaved.

    u' = u * cos - v * sin
    v' = v * cos + u * sin

The tables hold one angle for each pair, or one for each value. A program turns many heads of one token, so the
token's angles are read once. Strides are followed, so a transposed or sliced x is not copied.
"""

import triton
import triton.language as tl

from ..common import by_token, cdiv, dense_last, empty_in_order, power_of_two

TUNE = {"TILE": [4096, 1024, 2048, 8192], "PER_THREAD": [32, 16, 8]}


@triton.jit
def load_pairs(rows, live, half, INTERLEAVED: tl.constexpr, PAIRS: tl.constexpr):
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(rows + cols, mask=live & (cols < 2 * half), other=0.0)
        u, v = tl.split(tl.reshape(both, (both.shape[0], PAIRS, 2)))
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        u = tl.load(rows + cols, mask=live & (cols < half), other=0.0)
        v = tl.load(rows + half + cols, mask=live & (cols < half), other=0.0)
    return u.to(tl.float32), v.to(tl.float32)


@triton.jit
def load_angles(table, half, PER_VALUE: tl.constexpr, INTERLEAVED: tl.constexpr, PAIRS: tl.constexpr):
    if PER_VALUE:
        for_u, for_v = load_pairs(table, True, half, INTERLEAVED, PAIRS)
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        for_u = tl.load(table + cols, mask=cols < half, other=0.0).to(tl.float32)
        for_v = for_u
    return for_u, for_v


@triton.jit
def rotary_kernel(
    x, out, cos, sin, size_b, heads, x_a, x_b, x_h, out_a, out_b, out_h, cos_a, cos_b, cos_h, sin_a, sin_b, sin_h,
    HALF: tl.constexpr, PER_VALUE: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    program, groups = tl.program_id(0), tl.cdiv(heads, HEADS)
    a, b = (program // groups // size_b).to(tl.int64), (program // groups % size_b).to(tl.int64)
    first = (program % groups * HEADS).to(tl.int64)
    head = first + tl.arange(0, HEADS)[:, None]
    u, v = load_pairs(x + a * x_a + b * x_b + head * x_h, head < heads, HALF, INTERLEAVED, PAIRS)
    cos_u, cos_v = load_angles(cos + a * cos_a + b * cos_b + first * cos_h, HALF, PER_VALUE, INTERLEAVED, PAIRS)
    sin_u, sin_v = load_angles(sin + a * sin_a + b * sin_b + first * sin_h, HALF, PER_VALUE, INTERLEAVED, PAIRS)
    u, v = u * cos_u - v * sin_u, v * cos_v + u * sin_v

    out += a * out_a + b * out_b + head * out_h
    if INTERLEAVED:
        cols = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(out + cols, tl.reshape(tl.join(u, v), (HEADS, 2 * PAIRS)), mask=(head < heads) & (cols < 2 * HALF))
    else:
        cols = tl.arange(0, PAIRS)[None, :]
        tl.store(out + cols, u, mask=(head < heads) & (cols < HALF))
        tl.store(out + HALF + cols, v, mask=(head < heads) & (cols < HALF))


def rotary(x, cos, sin, *, interleaved=False, order=None, dtype=None):
    """x has up to four dimensions, and the tables broadcast over the leading ones."""
    x = dense_last(x)
    result = empty_in_order(x, order, dtype)
    x, out, cos, sin = by_token(x, result, cos, sin)
    size_a, size_b, heads, width = x.shape
    pairs = power_of_two(width // 2)
    shared_angles = cos.stride(2) == sin.stride(2) == 0
    group = power_of_two(heads, most=max(1, TUNE["TILE"][0] // (2 * pairs))) if shared_angles else 1
    rotary_kernel[(size_a * size_b * cdiv(heads, group),)](
        x, out, cos, sin, size_b, heads, *(stride for t in (x, out, cos, sin) for stride in t.stride()[:3]),
        width // 2, cos.shape[-1] == width, interleaved, group, pairs,
        num_warps=power_of_two(cdiv(2 * group * pairs, 32 * TUNE["PER_THREAD"][0]), most=16),
    )  # fmt: skip
    return result
