"""LayerNorm, after an optional residual add.

    h = x + residual
    y = (h - mean(h)) / sqrt(var(h) + eps) * weight + bias

A row stays in registers, so the variance is taken about the mean, without cancellation, and the row is read once.
A block walks over many rows and keeps the weight and the bias. Only the part of a row past WIDEST is read again.
"""

import torch

from ..common import SM_COUNT, as_rows
from ..cuda_common import NORM_CODE, PACK_CODE, ROW_CODE, build, dtype_of, row_block, vector_width

TUNE = {"PER_THREAD": [16, 8, 32], "THREADS_PER_SM": [768, 512, 1024, 2048, 32768], "WIDEST": [8192, 4096]}

KERNEL = r"""
// Subtracts the mean from the values inside the row, and returns the sum of their squares.
DEVICE float centre(float* h, float mean, int left) {
  float squares = 0;
  EACH(i) {
    h[i] = column(i - i % VEC) < left ? h[i] - mean : 0;
    squares += h[i] * h[i];
  }
  return squares;
}

extern "C" __global__ void __launch_bounds__(THREADS * ROWS) layernorm(
    const X* __restrict__ x, const R* __restrict__ residual, const W* __restrict__ weight, const B* __restrict__ bias,
    Y* __restrict__ out, S* __restrict__ summed, long long rows, int width, long long x_stride,
    long long residual_stride, float eps) {
  float gain[HELD], shift[HELD], h[HELD], more[HELD];
  for (long long first = blockIdx.x * ROWS; first < rows; first += gridDim.x * ROWS) {
    long long row = first + threadIdx.y;
    int n = row < rows ? width : 0;
    load_sum(h, x + row * x_stride, residual + row * residual_stride, n);
    if (KEEP_SUM) store_chunk(summed + row * width, h, n);
    float total = 0;
    EACH(i) total += h[i];
    for (int at = CHUNK; WIDE && at < n; at += CHUNK) {
      load_sum(more, x + row * x_stride + at, residual + row * residual_stride + at, n - at);
      if (KEEP_SUM) store_chunk(summed + row * width + at, more, n - at);
      float part = 0;
      EACH(i) part += more[i];
      total += part;
    }
    float mean = across_row(total, Add()) / width;

    float squares = centre(h, mean, n);
    for (int at = CHUNK; WIDE && at < n; at += CHUNK) {
      load_sum(more, x + row * x_stride + at, residual + row * residual_stride + at, n - at);
      squares += centre(more, mean, n - at);
    }
    float scale = rsqrtf(across_row(squares, Add()) / width + eps);

    for (int at = 0; at < (WIDE ? n : 1); at += CHUNK) {
      if (at) {
        load_sum(h, x + row * x_stride + at, residual + row * residual_stride + at, n - at);
        EACH(i) h[i] -= mean;
      }
      if (WIDE || first == blockIdx.x * ROWS) {
        load_chunk(gain, weight + at, HAS_WEIGHT ? width - at : 0, 1.f);
        load_chunk(shift, bias + at, HAS_BIAS ? width - at : 0);
      }
      EACH(i) h[i] = h[i] * scale * gain[i] + shift[i];
      store_chunk(out + row * width + at, h, n - at);
    }
  }
}
"""
SOURCE = PACK_CODE + ROW_CODE + NORM_CODE + KERNEL


def layernorm(x, weight=None, bias=None, residual=None, *, eps=1e-5, dims=1, keep_sum=False, dtype=None):
    """y over the last `dims` dimensions, or (y, h) with keep_sum."""
    out = x.new_empty(x.shape, dtype=dtype)
    residual = None if residual is None else residual.expand_as(x)
    summed = x.new_empty(x.shape, dtype=torch.result_type(x, residual)) if keep_sum else None
    x, weight, bias, residual = (as_rows(t, dims) for t in (x, weight, bias, residual))
    vector = vector_width(x, weight, bias, residual)
    tiles, block, defines = row_block(*x.shape, vector, TUNE["WIDEST"][0], TUNE["PER_THREAD"][0])
    kernel = build(
        SOURCE, "layernorm", X=x.dtype, R=dtype_of(residual), W=dtype_of(weight), B=dtype_of(bias), Y=out.dtype,
        S=dtype_of(summed), HAS_RESIDUAL=residual is not None, HAS_WEIGHT=weight is not None,
        HAS_BIAS=bias is not None, KEEP_SUM=keep_sum, **defines,
    )  # fmt: skip
    blocks = min(tiles, SM_COUNT * (TUNE["THREADS_PER_SM"][0] // (block[0] * block[1])))
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    kernel(blocks, block, x, residual, weight, bias, out, summed, *x.shape, *strides, eps)
    return (out, summed) if keep_sum else out
