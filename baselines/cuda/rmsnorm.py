"""RMSNorm, after an optional residual add.

    h = x + residual
    y = h / sqrt(mean(h * h) + eps) * (offset + weight)

A row stays in registers between its sum and its scaling, so it is read once. A block walks over many rows and
keeps the weight. Only the part of a row past WIDEST is read twice.
"""

import torch

from ..common import SM_COUNT, as_rows
from ..cuda_common import NORM_CODE, PACK_CODE, ROW_CODE, build, dtype_of, row_block, vector_width

TUNE = {"PER_THREAD": [16, 8, 32], "THREADS_PER_SM": [768, 512, 1024, 2048, 32768], "WIDEST": [8192, 4096, 16384]}

KERNEL = r"""
DEVICE void load_gain(float* to, const W* weight, int left, float offset) {
  load_chunk(to, weight, HAS_WEIGHT ? left : 0, 1.f);
  EACH(i) to[i] += offset;
}

extern "C" __global__ void __launch_bounds__(THREADS * ROWS) rmsnorm(
    const X* __restrict__ x, const R* __restrict__ residual, const W* __restrict__ weight, Y* __restrict__ out,
    S* __restrict__ summed, long long rows, int width, long long x_stride, long long residual_stride, float eps,
    float offset) {
  float gain[HELD], h[HELD], more[HELD], more_gain[HELD];
  load_gain(gain, weight, width, offset);
  for (long long first = blockIdx.x * ROWS; first < rows; first += gridDim.x * ROWS) {
    long long row = first + threadIdx.y;
    int n = row < rows ? width : 0;
    load_sum(h, x + row * x_stride, residual + row * residual_stride, n);
    float squares = 0;
    EACH(i) squares += h[i] * h[i];
    for (int at = CHUNK; WIDE && at < n; at += CHUNK) {
      load_sum(more, x + row * x_stride + at, residual + row * residual_stride + at, n - at);
      float part = 0;
      EACH(i) part += more[i] * more[i];
      squares += part;
    }
    float scale = rsqrtf(across_row(squares, Add()) / width + eps);

    if (KEEP_SUM) store_chunk(summed + row * width, h, n);
    EACH(i) h[i] = h[i] * scale * gain[i];
    store_chunk(out + row * width, h, n);
    for (int at = CHUNK; WIDE && at < n; at += CHUNK) {
      load_sum(more, x + row * x_stride + at, residual + row * residual_stride + at, n - at);
      load_gain(more_gain, weight + at, n - at, offset);
      if (KEEP_SUM) store_chunk(summed + row * width + at, more, n - at);
      EACH(i) more[i] = more[i] * scale * more_gain[i];
      store_chunk(out + row * width + at, more, n - at);
    }
  }
}
"""
SOURCE = PACK_CODE + ROW_CODE + NORM_CODE + KERNEL


def rmsnorm(x, weight=None, residual=None, *, eps=1e-6, offset=0.0, dims=1, keep_sum=False, dtype=None):
    """y over the last `dims` dimensions, or (y, h) with keep_sum."""
    out = x.new_empty(x.shape, dtype=dtype)
    residual = None if residual is None else residual.expand_as(x)
    summed = x.new_empty(x.shape, dtype=torch.result_type(x, residual)) if keep_sum else None
    x, weight, residual = (as_rows(t, dims) for t in (x, weight, residual))
    vector = vector_width(x, weight, residual)
    tiles, block, defines = row_block(*x.shape, vector, TUNE["WIDEST"][0], TUNE["PER_THREAD"][0])
    kernel = build(
        SOURCE, "rmsnorm", X=x.dtype, R=dtype_of(residual), W=dtype_of(weight), Y=out.dtype, S=dtype_of(summed),
        HAS_RESIDUAL=residual is not None, HAS_WEIGHT=weight is not None, KEEP_SUM=keep_sum, **defines,
    )  # fmt: skip
    blocks = min(tiles, SM_COUNT * (TUNE["THREADS_PER_SM"][0] // (block[0] * block[1])))
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    kernel(blocks, block, x, residual, weight, out, summed, *x.shape, *strides, eps, offset)
    return (out, summed) if keep_sum else out
