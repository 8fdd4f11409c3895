"""What the C++ kernels share: conversions, transposing copies, and the register tile that does their multiplying."""

import functools

import torch

from autokernel.runtime import cpp_kernel

# A candidate gets the fuser's vector helpers here: those that its C++ names.
VECTOR_CODE = ""

HEADERS = "#include <omp.h>\n#include <sys/mman.h>\n#include <type_traits>\n"

TILE_CODE = r"""
typedef long long Size;
struct BFloat16 { unsigned short bits; };
struct Float16 { unsigned short bits; };
INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size cdiv(Size a, Size b) { return (a + b - 1) / b; }

// The first n lanes, in float32. A boolean is read as the score that it adds in attention.
INLINE Floats get(const float* from, int n = W) { return load(from, n); }
INLINE Floats get(const BFloat16* from, int n = W) { return from_bfloat16(load(&from->bits, n)); }
INLINE Floats get(const Float16* from, int n = W) { return from_float16(load(&from->bits, n)); }
INLINE Floats get(const bool* from, int n = W) {
  return (Floats)(~from_bool(load((const unsigned char*)from, n)) & (Mask)splat(-INF));
}
INLINE float get_one(const float* from) { return *from; }
template <class T> INLINE float get_one(const T* from) { return get(from, 1)[0]; }
INLINE void put(float* to, Floats v, int n = W) { store(to, v, n); }
INLINE void put(BFloat16* to, Floats v, int n = W) { store(&to->bits, to_bfloat16(v), n); }
INLINE void put(Float16* to, Floats v, int n = W) { store(&to->bits, to_float16(v), n); }

template <int STEP = W / 2> INLINE void transpose(Floats* v) {
  Mask lanes = lane_numbers(), low = (lanes & STEP) != 0 ? lanes + W - STEP : lanes, high = low + STEP;
#pragma GCC unroll 16
  for (int i = 0; i < W; i++) {
    if (i & STEP) continue;
    Floats a = v[i], b = v[i + STEP];
#ifdef __clang__
    for (int k = 0; k < W; k++) v[i][k] = k & STEP ? b[k - STEP] : a[k], v[i + STEP][k] = k & STEP ? b[k] : a[k + STEP];
#else
    v[i] = __builtin_shuffle(a, b, low), v[i + STEP] = __builtin_shuffle(a, b, high);
#endif
  }
  if constexpr (STEP > 1) transpose<STEP / 2>(v);
}

// Copies a matrix of which either stride is 1 into dense rows, and fills each row up to a whole vector.
template <class To, class From> __attribute__((noinline)) static void copy_block(
    To* to, Size to_row, const From* from, Size row, Size step, Size rows, Size columns) {
  if (step == 1 || columns == 1) {
    for (Size i = 0; i < rows; i++)
      for_lanes(0, columns, LANES(j) { put(to + i * to_row + j, get(from + i * row + j, n)); });
    return;
  }
  for (Size j = 0; j < columns; j += W)
    for (Size i = 0; i < rows; i += W) {
      Floats v[W];
      if (i + W <= rows && j + W <= columns) {
#pragma GCC unroll 16
        for (int k = 0; k < W; k++) v[k] = get(from + (j + k) * step + i);
        transpose(v);
#pragma GCC unroll 16
        for (int k = 0; k < W; k++) put(to + (i + k) * to_row + j, v[k]);
        continue;
      }
      Floats edge[W] = {};
      for (int k = 0; k < least(W, columns - j); k++) edge[k] = get(from + (j + k) * step + i, least(W, rows - i));
      transpose(edge);
      for (int k = 0; k < least(W, rows - i); k++) put(to + (i + k) * to_row + j, edge[k]);
    }
}

// A tile's sums, one row of the panel and one element of a fill the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE_ROWS = 6, TILE_VECTORS = 4, UNROLL = 1;
#else
constexpr int TILE_ROWS = 6, TILE_VECTORS = 2, UNROLL = 4;  // beside 12 multiplications, the loop's own work shows
#endif
constexpr int PANEL = TILE_VECTORS * W;  // columns

// With PAIRS, each float of a and b holds two bfloat16 numbers that are neighbours along the sum.
#if PAIRS && defined(__AVX512BF16__)
constexpr int HALVES = 1;
INLINE Floats half_of(Floats v, int) { return v; }
INLINE Floats add_product(Floats total, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}
#else
constexpr int HALVES = PAIRS ? 2 : 1;
INLINE Floats half_of(Floats v, int half) { return !PAIRS ? v : (Floats)(half ? (Mask)v & ~0xffff : (Mask)v << 16); }
INLINE Floats add_product(Floats total, Floats a, Floats b) { return total + a * b; }
#endif

// sums (+)= a @ b, where b and sums have rows of PANEL. Each step also fetches `ahead`, which moves by `pace` bytes.
template <class B> struct Tile {
  const float* a;
  Size a_row, a_step;
  const B* b;
  Size depth;
  float* sums;
  bool add;
  const char* ahead = (const char*)b;
  Size pace = 0;

  template <int ROWS, int VECTORS> __attribute__((noinline)) void run_fixed() const {
    Floats total[ROWS][VECTORS] = {};
    const float* left = a;
    const char* fetch = ahead;
#pragma GCC unroll UNROLL
    for (const B *right = b, *end = b + depth * PANEL; right < end; right += PANEL, left += a_step, fetch += pace) {
      __builtin_prefetch(fetch, 0, 2);
      for (int half = 0; half < HALVES; half++) {
        Floats across[VECTORS];
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; j++) across[j] = half_of(get(right + j * W), half);
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; i++) {
          Floats down = half_of(PAIRS ? (Floats)splat(((const int*)left)[i * a_row]) : splat(left[i * a_row]), half);
#pragma GCC unroll 4
          for (int j = 0; j < VECTORS; j++) total[i][j] = add_product(total[i][j], down, across[j]);
        }
      }
    }
    float* to = sums;
    const bool onto = add;
#pragma GCC unroll 32
    for (int at = 0; at < ROWS * VECTORS; at++) {
      int i = at / VECTORS, j = at % VECTORS;
      put(to + i * PANEL + j * W, onto ? total[i][j] + get(to + i * PANEL + j * W) : total[i][j]);
    }
  }

  template <int ROWS = TILE_ROWS, int VECTORS = TILE_VECTORS> void run(int rows, int vectors) const {
    if constexpr (ROWS > 1 && VECTORS == TILE_VECTORS)
      if (rows < ROWS) return run<ROWS - 1, VECTORS>(rows, vectors);
    if constexpr (VECTORS > 1)
      if (vectors < VECTORS) return run<ROWS, VECTORS - 1>(rows, vectors);
    run_fixed<ROWS, VECTORS>();
  }
};

// Cuts a length into the fewest pieces of at most `limit`, as evenly as can be. [i] is where piece i starts.
struct Pieces {
  Size count, size, longer;
  Pieces(Size length, Size limit) : count(most(1, cdiv(length, limit))), size(length / count), longer(length % count) {}
  Size operator[](Size i) const { return i * size + least(i, longer); }
};

// A large new tensor otherwise takes a page fault for every 4 KB.
template <class T> INLINE void prefer_huge_pages(const T* data, Size count) {
#ifdef MADV_HUGEPAGE
  constexpr Size PAGE = 2 << 20;
  Size first = cdiv((Size)data, PAGE) * PAGE, end = (Size)(data + count) / PAGE * PAGE;
  if (first < end) madvise((void*)first, end - first, MADV_HUGEPAGE);
#endif
}
"""

TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Float16", torch.bool: "bool"}


@functools.cache
def build(source, name, **constants):
    """The launcher of a kernel. `constants` become macros; a dtype stands for its C++ type."""
    defines = {key: TYPES[value] if isinstance(value, torch.dtype) else value for key, value in constants.items()}
    defines.setdefault("PAIRS", False)
    own = f"namespace baseline {{{TILE_CODE}{source}}}\nusing baseline::{name};\n"  # its names may hide a helper's
    return cpp_kernel(HEADERS + VECTOR_CODE + own, name, defines=defines, flags=["-O2"])


def dense_either(x):
    """x with a stride of 1 in one of its last two dimensions, copied only if it has none."""
    return x if 1 in x.stride()[-2:] else x.contiguous()
