"""Softmax or log-softmax over the last dimension.

    z = x * scale - max(x * scale)
    y = exp(z) / sum(exp(z))        or, with log,    y = z - log(sum(exp(z)))

A row stays in registers, so it is read once. The part of a row past WIDEST joins the maximum and the sum in one
running pass, and is read again to be written.
"""

from ..common import as_rows
from ..cuda_common import PACK_CODE, ROW_CODE, build, row_block, vector_width

TUNE = {"PER_THREAD": [16, 8, 32], "WIDEST": [32768, 8192, 16384]}

KERNEL = r"""
DEVICE void load_scaled(float* to, const X* x, int left, float scale) {
  load_chunk(to, x, left, -INF);
  EACH(i) to[i] = __fmul_rn(to[i], scale);  // rounded now: fused with the subtraction, it would not cancel its maximum
}

extern "C" __global__ void __launch_bounds__(THREADS * ROWS) softmax(
    const X* __restrict__ x, Y* __restrict__ out, long long rows, int width, long long x_stride, float scale) {
  long long row = (long long)blockIdx.x * ROWS + threadIdx.y;
  int n = row < rows ? width : 0;
  x += row * x_stride;
  out += row * width;
  float z[HELD], own_top = LOWEST, own_total = 0;
  for (int at = CHUNK; WIDE && at < n; at += CHUNK) {
    load_scaled(z, x + at, n - at, scale);
    float before = own_top, part = 0;
    EACH(i) own_top = fmaxf(own_top, z[i]);
    EACH(i) part += __expf(z[i] - own_top);
    own_total = own_total * __expf(before - own_top) + part;
  }
  load_scaled(z, x, n, scale);
  float top = own_top;
  EACH(i) top = fmaxf(top, z[i]);
  top = across_row(top, Max());
  float total = WIDE ? own_total * __expf(own_top - top) : 0;
  EACH(i) {
    z[i] = LOG ? z[i] - top : __expf(z[i] - top);
    total += LOG ? __expf(z[i]) : z[i];
  }
  total = across_row(total, Add());

  float finish = LOG ? logf(total) : 1 / total;
  for (int at = 0; at < (WIDE ? n : 1); at += CHUNK) {
    if (at) {
      load_scaled(z, x + at, n - at, scale);
      EACH(i) z[i] = LOG ? z[i] - top : __expf(z[i] - top);
    }
    EACH(i) z[i] = LOG ? z[i] - finish : z[i] * finish;
    store_chunk(out + at, z, n - at);
  }
}
"""
SOURCE = PACK_CODE + ROW_CODE + KERNEL


def softmax(x, *, scale=1.0, log=False, dtype=None):
    """The scale must be positive."""
    out = x.new_empty(x.shape, dtype=dtype)
    x = as_rows(x)
    tiles, block, defines = row_block(*x.shape, vector_width(x), TUNE["WIDEST"][0], TUNE["PER_THREAD"][0])
    kernel = build(SOURCE, "softmax", X=x.dtype, Y=out.dtype, LOG=log, **defines)
    kernel(tiles, block, x, out, *x.shape, x.stride(0), scale)
    return out
