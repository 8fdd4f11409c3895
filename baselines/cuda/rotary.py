"""Rotary position embedding. Each pair (u, v) is (x[i], x[i + width / 2]), or (x[2i], x[2i + 1]) when interleaved.

    u' = u * cos - v * sin
    v' = v * cos + u * sin

The tables hold one angle for each pair, or one for each value. A thread turns the same pairs in many heads of one
token, so it reads their angles once. Strides are followed, so a transposed or sliced x is not copied.
"""

from ..common import SM_COUNT, by_token, cdiv, dense_last, empty_in_order
from ..cuda_common import PACK_CODE, build, vector_width

TUNE = {"THREADS": [128, 64, 256], "HEADS": [32, 4, 8, 16], "TOGETHER": [4, 2, 8]}

KERNEL = r"""
// VEC pairs, starting with pair `first`, lie in two packs. These give a pack's place, and a value's place in the two.
DEVICE int pack_at(int first, int pack) { return INTERLEAVED ? 2 * first + pack * VEC : first + pack * HALF; }
DEVICE int slot(int pair, int side) { return INTERLEAVED ? 2 * pair + side : pair + side * VEC; }

template <class E> DEVICE void load_pairs(float* to, const E* from, int first, bool inside = true) {
  UNROLL for (int pack = 0; pack < 2; pack++) load<VEC>(to + pack * VEC, from + pack_at(first, pack), inside);
}

template <class E> DEVICE void load_angles(float* to, const E* table, int first) {
  if (PER_VALUE) return load_pairs(to, table, first);
  float by_pair[VEC];
  load<VEC>(by_pair, table + first);
  UNROLL for (int i = 0; i < VEC; i++) to[slot(i, 0)] = to[slot(i, 1)] = by_pair[i];
}

extern "C" __global__ void __launch_bounds__(THREADS) rotary(
    const X* __restrict__ x, Y* __restrict__ out, const C* __restrict__ cosines, const S* __restrict__ sines,
    long long tokens, int size_b, int heads, int group, long long x_a, long long x_b, long long x_h, long long out_a,
    long long out_b, long long out_h, long long cos_a, long long cos_b, long long cos_h, long long sin_a,
    long long sin_b, long long sin_h) {
  long long index = (long long)blockIdx.x * THREADS + threadIdx.x, token = index / (HALF / VEC);
  if (token >= tokens) return;
  long long a = token / size_b, b = token % size_b;
  int first = index % (HALF / VEC) * VEC, begin = blockIdx.y * group, end = min(begin + group, heads);
  float c[2 * VEC], s[2 * VEC];
  load_angles(c, cosines + a * cos_a + b * cos_b + begin * cos_h, first);
  load_angles(s, sines + a * sin_a + b * sin_b + begin * sin_h, first);
  x += a * x_a + b * x_b;
  out += a * out_a + b * out_b;
  for (int head = begin; head < end; head += TOGETHER) {
    float in[TOGETHER][2 * VEC], turned[2 * VEC];  // several heads' loads are in flight at once
    UNROLL for (int h = 0; h < TOGETHER; h++) load_pairs(in[h], x + (head + h) * x_h, first, head + h < end);
    UNROLL for (int h = 0; h < TOGETHER; h++) {
      UNROLL for (int i = 0; i < VEC; i++) {
        int u = slot(i, 0), v = slot(i, 1);
        turned[u] = in[h][u] * c[u] - in[h][v] * s[u];
        turned[v] = in[h][v] * c[v] + in[h][u] * s[v];
      }
      if (head + h < end) UNROLL for (int pack = 0; pack < 2; pack++)
        store<VEC>(out + (head + h) * out_h + pack_at(first, pack), turned + pack * VEC);
    }
  }
}
"""
SOURCE = PACK_CODE + KERNEL


def rotary(x, cos, sin, *, interleaved=False, order=None, dtype=None):
    """x has up to four dimensions, and the tables broadcast over the leading ones."""
    x = dense_last(x)
    result = empty_in_order(x, order, dtype)
    x, out, cos, sin = by_token(x, result, cos, sin)
    size_a, size_b, heads, width = x.shape
    vector = vector_width(x[..., : width // 2], out, cos, sin)
    threads = TUNE["THREADS"][0]
    blocks = cdiv(size_a * size_b * width // (2 * vector), threads)
    shared_angles = cos.stride(2) == sin.stride(2) == 0
    group = min(TUNE["HEADS"][0], cdiv(heads, cdiv(2 * SM_COUNT, blocks))) if shared_angles else 1
    kernel = build(
        SOURCE, "rotary", X=x.dtype, Y=out.dtype, C=cos.dtype, S=sin.dtype, VEC=vector, HALF=width // 2,
        PER_VALUE=cos.shape[-1] == width, INTERLEAVED=interleaved, THREADS=threads, TOGETHER=TUNE["TOGETHER"][0],
    )  # fmt: skip
    strides = (stride for t in (x, out, cos, sin) for stride in t.stride()[:3])
    kernel((blocks, cdiv(heads, group)), threads, x, out, cos, sin, size_a * size_b, size_b, heads, group, *strides)
    return result
