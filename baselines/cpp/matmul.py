"""A matrix product with any pointwise epilogue, or two products of one input, as in a gated MLP.

    y = epilogue(a @ b)        y = epilogue(a @ gate, a @ up)

b is cut into panels as wide as a register tile. A weight is packed into panels by the first call, and later calls
fetch each panel from memory while they multiply by the one before. Any other b is packed a piece at a time, into the
cache. Rows of a are read in place. Sums are float32, and the epilogue takes them while they are in the cache.
A bfloat16 weight is multiplied two numbers to a lane, which AVX512-BF16 does in one instruction.
"""

import math

import torch

from ..common import as_batches, cdiv
from ..cpp_common import build, dense_either
from ..cpp_product import epilogue_arguments, product_code

TUNE = {"BLOCK_M": [256, 128], "BLOCK_K": [384, 768, 192], "STRIP": [128, 64]}

KERNEL = r"""
typedef ELEMENT T;
// With PACKED, b0 and b1 are given only to the call that fills `packed`. `dense` is room for a, if a needs a copy.
extern "C" void matmul(
    const T* a, Size a_batch, Size a_row, Size a_step, float* dense, const T* b0, const T* b1, Size b_batch, Size b_row,
    Size b_step, T* packed, Size batches, Size m, Size n, Size k, EPILOGUE_PARAMETERS) {
  const Epilogue epilogue = EPILOGUE(m, n);
  const Size dense_row = cdiv(k, 16) * 16, panels = cdiv(n, PANEL);
  const Product product = dense ? Product{batches, m, n, k, dense, m * dense_row, dense_row}
                                : Product{batches, m, n, k, (const float*)a, a_batch, a_row};
  epilogue.prepare(batches * m * n);
  if (PACKED && b0) prefer_huge_pages(packed, panels * PARTS * k * PANEL);
  auto pack = [&](auto* to, Size batch, Size index, int part, Size from, Size depth) {
    const T* corner = (part ? b1 : b0) + batch * b_batch + from * b_row + index * PANEL * b_step;
    copy_block(to, PANEL, corner, b_row, b_step, depth, least(PANEL, n - index * PANEL));
    return to;
  };
#pragma omp parallel if (is_worth_threads(product))
  {
    if (dense) {
#pragma omp for collapse(2)
      for (Size batch = 0; batch < batches; batch++)
        for (Size row = 0; row < m; row += 32)
          copy_block(dense + (batch * m + row) * dense_row, dense_row, a + batch * a_batch + row * a_row, a_row, a_step,
                     least(32, m - row), k);
    }
#if PACKED
    if (b0) {
#pragma omp for
      for (Size slot = 0; slot < panels * PARTS; slot++)
        pack(packed + slot * k * PANEL, 0, slot / PARTS, slot % PARTS, 0, k);
    }
    auto panel = [&](Size, Size index, int part, Size from, Size) {
      return packed + ((index * PARTS + part) * k + from) * PANEL;
    };
#else
    alignas(64) float room[BLOCK_K * PANEL];
    auto panel = [&](auto... which) { return pack(room, which...); };
#endif
    share_of_product<PACKED>(product, panel, epilogue);
  }
}
"""


class Matmul:
    """Call it with a, a list of one or two matrices b, and the epilogue's operands. It returns a list of outputs.

    See `product_code` for the epilogue and its dtypes. With `weights`, which then stand for b, pass None as the list.
    """

    def __init__(self, epilogue, dtype, operands, outputs, parts=1, weights=None):
        tuned = {name: values[0] for name, values in TUNE.items()}
        source = product_code(epilogue, operands, outputs) + KERNEL
        packed = weights is not None
        if not packed:  # larger blocks pack each piece of b fewer times, and read it in longer runs
            tuned |= {name: 2 * tuned[name] for name in ("BLOCK_M", "BLOCK_K")}
        self.pairs = packed and dtype is torch.bfloat16 and len(weights[0]) % 2 == 0
        if self.pairs:
            dtype, weights = torch.float32, [_as_pairs(weight.T).T for weight in weights]
        self.kernel = build(source, "matmul", ELEMENT=dtype, PARTS=parts, PACKED=packed, PAIRS=self.pairs, **tuned)
        self.outputs, self.unpacked, self.packed = outputs, weights, None
        if packed:
            k, self.n = weights[0].shape
            self.packed = weights[0].new_empty(parts * k * cdiv(self.n, 64) * 64)  # no panel is wider than 64

    def __call__(self, a, matrices, *operands):
        a, matrices = _as_pairs(a) if self.pairs else a, matrices or self.unpacked
        *leading, k = a.shape
        if matrices and matrices[0].dim() > 2:
            a, b, shape = as_batches(a, matrices[0])
            a, matrices, (batches, m, _) = dense_either(a), [b], a.shape
            n, a_strides = shape[-1], a.stride()
        else:
            batches, m, n = 1, math.prod(leading), matrices[0].shape[1] if matrices else self.n
            shape, a_strides = (*leading, n), (0, k, 1)
            if not a.is_contiguous():
                a = dense_either(a.reshape(m, k))
                a_strides = (0, *a.stride())
        in_place = a.dtype is torch.float32 and a_strides[2] == 1
        dense = None if in_place else a.new_empty(batches * m * cdiv(k, 16) * 16, dtype=torch.float32)
        outputs = [a.new_empty(shape, dtype=dtype) for dtype in self.outputs]
        b = _alike(matrices) if matrices else (None, None, 0, 0, 0)
        extra = epilogue_arguments(operands, shape, batches, m, n)
        self.kernel(a, *a_strides, dense, *b, self.packed, batches, m, n, k, *extra, *outputs)
        self.unpacked = None
        return outputs


def _as_pairs(x):
    """Each two bfloat16 numbers of a row as the bits of one float32."""
    flat = x.reshape(-1).contiguous()
    aligned = flat.clone() if flat.storage_offset() % 2 else flat
    return aligned.view(torch.float32).view(*x.shape[:-1], x.shape[-1] // 2)


def _alike(matrices):
    """The first and the last matrix, and the three strides that they share."""
    first, last = dense_either(matrices[0]), dense_either(matrices[-1])
    if first.stride() != last.stride():
        first, last = first.contiguous(), last.contiguous()
    return first, last, *(0, *first.stride())[-3:]
