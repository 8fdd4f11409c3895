"""Sum, mean, maximum or minimum over neighbouring dimensions.

    y[outer, inner] = op(x[outer, :, inner])

The tile's long side follows memory, whichever dimension is reduced. When there are too few results to fill the GPU,
the reduced dimension is split and a second launch joins the float32 parts: no atomics, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl

from ..common import SM_COUNT, around, cdiv, power_of_two

TUNE = {"TILE": [4096, 2048, 8192], "WARPS": [8, 4], "COLUMNS": [128, 64, 256], "PROGRAMS_PER_SM": [4, 2, 8]}


@triton.jit
def reduce_kernel(
    x, out, kept, length, span, outer_stride, kept_stride, step, factor,
    OP: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tiles, part = tl.cdiv(kept, KEPT), tl.program_id(1)
    outer = (tl.program_id(0) // tiles).to(tl.int64)
    index = (tl.program_id(0) % tiles).to(tl.int64) * KEPT + tl.arange(0, KEPT)
    x += outer * outer_stride + index[:, None] * kept_stride
    neutral: tl.constexpr = 0.0 if OP == "sum" else float("-inf")
    sign: tl.constexpr = -1.0 if OP == "amin" else 1.0  # min(x) = -max(-x)
    partial = tl.full((KEPT, BLOCK), neutral, tl.float32)
    for start in range(0, span, BLOCK):
        at = part.to(tl.int64) * span + start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + at * step, mask=(index[:, None] < kept) & (at < length), other=sign * neutral)
        values = values.to(tl.float32) * sign
        partial = partial + values if OP == "sum" else tl.maximum(partial, values, propagate_nan=tl.PropagateNan.ALL)
    if OP == "sum":
        result = tl.sum(partial, 1) * factor
    else:
        result = tl.max(partial, 1) * sign + tl.sum(tl.where(partial != partial, partial, 0.0), 1)  # tl.max drops NaN
    tl.store(out + (outer * tl.num_programs(1) + part) * kept + index, result, mask=index < kept)


def reduce_middle(x, out, op, factor, split):
    """Reduces x[outer, length, inner] into the contiguous `out`."""
    if x.shape[2] == 1:
        x = x.transpose(0, 2)  # rows take the place of columns, so that short ones can share a tile
    outer, length, kept = x.shape
    tile = TUNE["TILE"][0]
    least = power_of_two(kept, most=TUNE["COLUMNS"][0]) if x.stride(2) == 1 else 1
    block = power_of_two(length, most=tile // least)
    height = power_of_two(kept, most=tile // block)
    programs = outer * cdiv(kept, height)
    parts = max(1, min(SM_COUNT * TUNE["PROGRAMS_PER_SM"][0] // programs, length // (4 * block))) if split else 1
    span = cdiv(length, parts * block) * block
    parts = cdiv(length, span)
    partial = out if parts == 1 else x.new_empty((outer, parts, kept), dtype=torch.float32)
    # The stride of a dimension of size 1 is arbitrary, and an odd one would rule out vector loads.
    outer_stride, step, kept_stride = (stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    reduce_kernel[(programs, parts)](
        x, partial, kept, length, span, outer_stride, kept_stride, step, factor if parts == 1 else 1.0,
        op, height, block, num_warps=TUNE["WARPS"][0],
    )  # fmt: skip
    if parts > 1:
        reduce_middle(partial, out, op, factor, split=False)


def reduce(x, *, op="sum", first=-1, last=-1, keepdim=False, dtype=None):
    """`op` is "sum", "mean", "amax" or "amin", over the dimensions from first to last."""
    first, last = first % x.dim(), last % x.dim()
    out = x.new_empty((*x.shape[:first], *[1] * (last + 1 - first) * keepdim, *x.shape[last + 1 :]), dtype=dtype)
    x = around(x, first, last)
    reduce_middle(x, out, "sum" if op == "mean" else op, 1 / x.shape[1] if op == "mean" else 1.0, split=True)
    return out
