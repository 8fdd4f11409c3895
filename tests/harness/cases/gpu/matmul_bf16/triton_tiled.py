"""accept: bfloat16 operands, float32 sums."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def matmul(a, b, out, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + cols, mask=(inner[:, None] < k) & (cols < n), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + cols, total, mask=(rows < m) & (cols < n))


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        out = a.new_empty(m, n)
        bm, bn, bk = 64, 64, 32
        matmul[(triton.cdiv(m, bm), triton.cdiv(n, bn))](a, b, out, m, n, k, bm, bn, bk)
        return out
