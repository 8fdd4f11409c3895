// Vector helpers for the C++ emitter, on the vector extensions of GCC and Clang. A kernel gets the sections it uses.

//# W INLINE Floats Mask Vector
#if defined(__AVX512F__)
constexpr int W = 16;  // lanes in a vector
#elif defined(__AVX__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
#define INLINE static inline __attribute__((always_inline))
template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = W> using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float>;
using Mask = Vector<int>;  // all ones where true

//# INF NOT_A_NUMBER
constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

//# splat
template <class T> INLINE Vector<T> splat(T value) { return value - Vector<T>{}; }

//# as
template <class T, class V> INLINE Vector<T> as(V v) { return __builtin_convertvector(v, Vector<T>); }

//# lane_numbers
INLINE Mask lane_numbers() {
  Mask v;
  for (int k = 0; k < W; k++) v[k] = k;
  return v;
}

//# for_lanes LANES
// Calls body(first, n) on each vector. n is the constant W for all but the last, so the main loop has no masks.
#define LANES(first) [&](long long first, int n) __attribute__((always_inline))
template <class Body> INLINE void for_lanes(long long begin, long long end, Body body) {
  for (; begin + W <= end; begin += W) body(begin, W);
  if (begin < end) body(begin, (end - begin) & (W - 1));
}

//# load
template <class T> INLINE Vector<T> load(const T* from, int n) {
  Vector<T> v{};
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4)
    if (n < W) return (Vector<T>)__builtin_ia32_loadups512_mask((const float*)from, Floats{}, (1u << n) - 1);
#endif
  if (n == W) {
    __builtin_memcpy(&v, from, sizeof v);
    return v;
  }
  T part[W] = {};
  __builtin_memcpy(part, from, n * sizeof(T));
  __builtin_memcpy(&v, part, sizeof v);
  return v;
}

//# load_strided
template <class T> INLINE Vector<T> load_strided(const T* from, long long step, int n) {
#ifndef __clang__
  if constexpr (sizeof(T) == 4)
    if (step == 2 && n == W) {  // pairs, as in interleaved rotary embeddings: two loads that end at the last element
      Mask lanes = lane_numbers();
      return __builtin_shuffle(load(from, W), load(from + W - 1, W), 2 * lanes - (lanes >= W / 2));
    }
#endif
  Vector<T> v{};
  for (int k = 0; k < W; k++) v[k] = from[k < n ? k * step : 0];
  return v;
}

//# store
template <class T> INLINE void store(T* to, Vector<T> v, int n) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4)
    if (n < W) return __builtin_ia32_storeups512_mask((float*)to, (Floats)v, (1u << n) - 1);
#endif
  if (n == W) return (void)__builtin_memcpy(to, &v, sizeof v);
  Vector<T> part = v;
  __builtin_memcpy(to, &part, n * sizeof(T));
}

//# store_result finish_stores
// With STREAM, results bypass the cache. That saves reading each line before it is written, but the next op misses.
template <class T> INLINE void store_result(T* to, Vector<T> v, int n) {
#ifdef __AVX__
  if constexpr (STREAM && sizeof v >= 32 && sizeof(T) <= 4)
    if (n == W && (unsigned long long)to % sizeof v == 0) {
      asm("vmovntps %1, %0" : "=m"(*(Vector<T>*)to) : "v"(v));
      return;
    }
#endif
  store(to, v, n);
}
INLINE void finish_stores() {
#ifdef __AVX__
  if (STREAM) __builtin_ia32_sfence();
#endif
}

//# store_strided
template <class T> INLINE void store_strided(T* to, long long step, Vector<T> v, int n) {
  for (int k = 0; k < n; k++) to[k * step] = v[k];
}

//# from_bfloat16
INLINE Floats from_bfloat16(Vector<unsigned short> v) {
#ifdef __AVX2__
  Mask wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(v));
  return (Floats)(wide << 16);
#else
  return (Floats)(as<unsigned>(v) << 16);
#endif
}

//# to_bfloat16
INLINE Vector<unsigned short> to_bfloat16(Floats v) {  // to nearest, ties to even
  auto bits = (Vector<unsigned>)v;
  bits = v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
#ifdef __AVX512F__
  Vector<unsigned short> narrow;
  asm("vpmovdw %1, %0" : "=v"(narrow) : "v"(bits));
  return narrow;
#else
  return as<unsigned short>(bits);
#endif
}

//# from_float16
INLINE Floats from_float16(Vector<unsigned short> v) {
#ifdef __F16C__
  Floats wide;
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(v));
  return wide;
#else
  Mask bits = as<int>(v), rest = (bits & 0x7fff) << 13;
  Mask size = rest >= 0x7c00 << 13 ? rest | 0x7f800000 : (Mask)((Floats)rest * 0x1p112f);
  return (Floats)(size | bits >> 15 << 31);
#endif
}

//# to_float16
INLINE Vector<unsigned short> to_float16(Floats v) {  // to nearest, ties to even
#ifdef __F16C__
  Vector<unsigned short> narrow;
  asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(v));
  return narrow;
#else
  Mask size = (Mask)v & 0x7fffffff;
  Mask subnormal = (Mask)((Floats)size + 0.5f) - 0x3f000000;
  Mask normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Mask bits = size > 0x7f800000 ? 0x7e00 : size >= 143 << 23 ? 0x7c00 : size < 113 << 23 ? subnormal : normal;
  return as<unsigned short>(bits | ((Mask)v >> 16 & 0x8000));
#endif
}

//# from_bool
INLINE Mask from_bool(Vector<unsigned char> v) {
#ifdef __AVX512F__
  Mask wide;
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "vm"(v));
  return wide != 0;
#else
  return as<int>(as<short>(v)) != 0;
#endif
}

//# to_bool
INLINE Vector<unsigned char> to_bool(Mask v) { return as<unsigned char>(as<short>(-v)); }

//# where
INLINE Floats where(Mask test, Floats a, Floats b) { return test != 0 ? a : b; }
INLINE Mask where(Mask test, Mask a, Mask b) { return (test & a) | (~test & b); }

//# permuted
template <class V> INLINE V permuted(V v, Mask from) {
#ifdef __clang__
  V result;
  for (int k = 0; k < W; k++) result[k] = v[from[k]];
  return result;
#else
  return __builtin_shuffle(v, from);
#endif
}

//# first_lanes
template <class V> INLINE V first_lanes(V v, int n, V others) {
  return n == W ? v : where(lane_numbers() < n, v, others);
}

//# abs
INLINE Floats abs(Floats x) { return (Floats)((Mask)x & 0x7fffffff); }

//# copysign
INLINE Floats copysign(Floats size, Floats sign) { return (Floats)((Mask)abs(size) | ((Mask)sign & ~0x7fffffff)); }

//# at_least
// a > b ? a : b, so NaN in b is kept and NaN in a is not. Compilers often miss that this is one instruction.
INLINE Floats at_least(Floats a, Floats b) {
#ifdef __AVX__
  Floats larger;
  asm("vmaxps %2, %1, %0" : "=v"(larger) : "v"(a), "vm"(b));
  return larger;
#else
  return a > b ? a : b;
#endif
}

//# at_most
INLINE Floats at_most(Floats a, Floats b) {  // a < b ? a : b
#ifdef __AVX__
  Floats smaller;
  asm("vminps %2, %1, %0" : "=v"(smaller) : "v"(a), "vm"(b));
  return smaller;
#else
  return a < b ? a : b;
#endif
}

//# maximum
INLINE Floats maximum(Floats a, Floats b) { return a != a ? a : at_least(a, b); }

//# minimum
INLINE Floats minimum(Floats a, Floats b) { return a != a ? a : at_most(a, b); }

//# rounded
// Keeps the compiler from fusing the arithmetic that made x with what follows.
INLINE Floats rounded(Floats x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#else
  asm("" : "+m"(x));
#endif
  return x;
}

//# fold
// Combines all lanes, and leaves the result in each.
template <int STEP = W / 2, class V, class Combine> INLINE V fold(V v, Combine combine) {
  if constexpr (STEP == 0) return v;
  else return fold<STEP / 2>(combine(v, permuted(v, lane_numbers() ^ STEP)), combine);
}

//# Sum
// Two chains take turns, to hide the latency of the addition. Every 128 steps they move to a compensated total,
// so the error does not grow with the length.
struct Sum {
  Floats even{}, odd{}, settled{}, excess{};
  int room = 128;
  void add(Floats v, int n = W) {
    Floats next = even + first_lanes(v, n, Floats{});
    even = odd, odd = next;
    if (__builtin_expect(--room == 0, 0)) {
      Floats part = even + odd - excess, total = settled + part;
      excess = total - total == 0.0f ? total - settled - part : Floats{};
      settled = total, even = odd = Floats{}, room = 128;
    }
  }
  Floats by_lane() { return settled + (even + odd - excess); }
  Floats whole() { return fold(by_lane(), [](Floats a, Floats b) { return a + b; }); }
};

//# Running
template <class V, V (*combine)(V, V)> struct Running {
  V start, even = start, odd = start;
  void add(V v, int n = W) {
    V next = combine(first_lanes(v, n, start), even);
    even = odd, odd = next;
  }
  V by_lane() { return combine(even, odd); }
  V whole() { return fold(by_lane(), combine); }
};

//# multiply
template <class V> INLINE V multiply(V a, V b) { return a * b; }

//# each_lane
template <class Function, class... V> INLINE Floats each_lane(Function function, V... v) {
  Floats result;
  for (int k = 0; k < W; k++) result[k] = function(v[k]...);
  return result;
}

//# sqrt
INLINE Floats sqrt(Floats x) {
#if defined(__AVX__)
  asm("vsqrtps %0, %0" : "+v"(x));
  return x;
#else
  return each_lane([](float lane) { return __builtin_sqrtf(lane); }, x);
#endif
}

//# rsqrt
INLINE Floats rsqrt(Floats x) { return 1.0f / sqrt(x); }

//# rint
INLINE Floats rint(Floats x) { return abs(x) < 0x1p23f ? copysign(abs(x) + 0x1p23f - 0x1p23f, x) : x; }

//# floor
INLINE Floats floor(Floats x) { return rint(rounded(x)) > x ? rint(rounded(x)) - 1.0f : rint(rounded(x)); }

//# ceil
INLINE Floats ceil(Floats x) { return -floor(-x); }

//# trunc
INLINE Floats trunc(Floats x) { return copysign(floor(abs(x)), x); }

//# Exponential
// exp(x) = 2^n exp(r), with |r| <= ln 2 / 2.
struct Exponential {
  Floats n, r;
  Exponential(Floats x) : n(x * 1.44269504f + 0x1.8p23f - 0x1.8p23f), r(x - n * 0.693359375f + n * 2.12194440e-4f) {}
  // v 2^n, or 0 where x is so low that it rounds to 0: masked scores are common, and a real underflow is slow.
  Floats scaled(Floats v, Floats x) {
#ifdef __AVX512F__
    auto not_less = __builtin_ia32_cmpps512_mask(x, splat(-104.0f), 5, -1, 4);
    return __builtin_ia32_scalefps512_mask(v, n, Floats{}, not_less, 4);
#else
    Mask whole = as<int>(x < -104.0f ? Floats{} : n), half = whole >> 1;
    return (x < -104.0f ? Floats{} : v) * (Floats)((half + 127) << 23) * (Floats)((whole - half + 127) << 23);
#endif
  }
};

//# exp
INLINE Floats exp(Floats x) {  // the polynomial is a minimax fit, good to 1e-7
  Exponential e(at_most(splat(89.0f), x));
  Floats r = e.r, p = 0.49999148f + r * (0.166676377f + r * (0.0418981318f + r * 0.00829029778f));
  return e.scaled(1.0f + r * (0.999999706f + r * p), x);
}

//# scaled_expm1
// scale (exp(x) - 1) for a moderate x. The polynomial is a minimax fit, good to 2e-8.
INLINE Floats scaled_expm1(Floats x, float scale) {
  Exponential e(x);
  Floats r = e.r, power = e.scaled(splat(scale), Floats{});
  Floats p = 0.499999982f + r * (0.166665435f + r * (0.0416672004f + r * (0.00836654301f + r * 0.00138825299f)));
  return power * (r + r * r * p) + (power - scale);
}

//# expm1
INLINE Floats expm1(Floats x) {  // by halves, since 2^n may overflow when the result does not
  return 2.0f * scaled_expm1(at_least(splat(-20.0f), at_most(splat(89.0f), x)), 0.5f);
}

//# tanh
INLINE Floats tanh(Floats x) {
  Floats grown = scaled_expm1(2.0f * at_least(splat(-10.0f), at_most(splat(10.0f), x)), 1.0f);
  return grown / (grown + 2.0f);
}

//# erf
INLINE Floats erf(Floats x) {  // erfc(a) = exp(-a p(a)); p is a minimax fit on [0, 4], good to 4e-8 of erf
  Floats a = at_most(splat(4.0f), abs(x));
  Floats p = 0.000205848182f + a * (0.0012516541f + a * (-0.000380968828f + a * 4.0703696e-5f));
  p = 1.12837921f + a * (0.636616491f + a * (0.102814446f + a * (-0.0193218132f + a * p)));
  return copysign(scaled_expm1(-a * p, 1.0f), x);
}

//# log
INLINE Floats log(Floats x) {  // x = 2^n m, and log(m) = 2 atanh(s) with s = (m - 1) / (m + 1)
  Mask tiny = x < 0x1p-126f, bits = (Mask)(tiny ? x * 0x1p23f : x);
  Mask n = ((bits & 0x7fffffff) - 0x3f3504f3) >> 23;
  Floats m = (Floats)((bits & 0x7fffffff) - n * (1 << 23)), s = (m - 1.0f) / (m + 1.0f), q = s * s;
  Floats near = 2.0f * s + s * q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
  Floats result = as<float>(n - (tiny & 23)) * 0.693147181f + near;
  return x > 0.0f ? (x == INF ? x : result) : x == 0.0f ? splat(-INF) : splat(NOT_A_NUMBER);
}

//# log1p
INLINE Floats log1p(Floats x) {  // the second term gives back what 1 + x rounds away
  Floats sum = 1.0f + (x = rounded(x));
  return log(sum) + ((sum > 0.0f) & (sum < 0x1p24f) ? (x - (sum - 1.0f)) / sum : Floats{});
}

//# sine
// sin(x + quarters pi / 2). The reduction needs fused multiply-adds and a moderate x; else the C library takes over.
INLINE Floats sine(Floats x, int quarters) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  constexpr float most = 1e5f;
#else
  constexpr float most = 0.75f;
#endif
  if (__builtin_expect(fold(abs(x) > most, [](Mask a, Mask b) { return a | b; })[0], 0))
    return each_lane([=](float lane) { return quarters ? __builtin_cosf(lane) : __builtin_sinf(lane); }, x);
  Floats turns = x * 0.636619772f + 0x1.8p23f - 0x1.8p23f;
  Floats r = x - turns * 0x1.921fb6p0f + turns * 0x1.777a5cp-25f + turns * 0x1.ee59dap-50f, q = r * r;
  Floats odd = r + r * q * (-1.0f / 6 + q * (1.0f / 120 + q * (-1.0f / 5040 + q * (1.0f / 362880))));
  Floats even = 1.0f + q * (-0.5f + q * (1.0f / 24 + q * (-1.0f / 720 + q * (1.0f / 40320 - q * (1.0f / 3628800)))));
  Mask quadrant = as<int>(turns) + quarters;
  Floats result = (quadrant & 1) != 0 ? even : odd;
  return (quadrant & 2) != 0 ? -result : result;
}

//# sin
INLINE Floats sin(Floats x) { return sine(rounded(x), 0); }

//# cos
INLINE Floats cos(Floats x) { return sine(rounded(x), 1); }

//# Ints to_ints to_floats
// 64-bit integers as their low and high words. Compilers handle a vector of twice the native size lane by lane.
struct Ints {
  Vector<unsigned> low;
  Mask high;
  long long operator[](int k) const { return (long long)((unsigned long long)high[k] << 32 | low[k]); }
  template <class Function> INLINE Ints from(Function lane) {
    Ints v;
    for (int k = 0; k < W; k++) {
      long long value = lane(k);
      v.low[k] = value, v.high[k] = value >> 32;
    }
    return v;
  }
};
INLINE Ints to_ints(long long value) { return {splat((unsigned)value), splat((int)(value >> 32))}; }
INLINE Ints to_ints(Mask v) { return {(Vector<unsigned>)v, v >> 31}; }
INLINE Ints to_ints(Floats v) { return Ints::from([=](int k) { return (long long)v[k]; }); }
INLINE bool fits_int(Ints v) { return !fold(v.high ^ (Mask)v.low >> 31, [](Mask a, Mask b) { return a | b; })[0]; }
INLINE Floats to_floats(Ints v) {
  if (__builtin_expect(fits_int(v), 1)) return as<float>((Mask)v.low);
  Floats result;
  for (int k = 0; k < W; k++) result[k] = v[k];
  return result;
}
INLINE Ints operator+(Ints a, Ints b) { return {a.low + b.low, a.high + b.high - (a.low + b.low < a.low)}; }
INLINE Ints operator-(Ints a, Ints b) { return {a.low - b.low, a.high - b.high + (a.low < b.low)}; }
INLINE Ints operator-(Ints a) { return Ints{} - a; }
INLINE Ints operator*(Ints a, Ints b) { return Ints::from([=](int k) { return 1ULL * a[k] * b[k]; }); }
INLINE Ints operator/(Ints a, Ints b) { return Ints::from([=](int k) { return a[k] / b[k]; }); }
INLINE Ints operator%(Ints a, Ints b) { return Ints::from([=](int k) { return a[k] % b[k]; }); }
INLINE Ints operator&(Ints a, Ints b) { return {a.low & b.low, a.high & b.high}; }
INLINE Ints operator|(Ints a, Ints b) { return {a.low | b.low, a.high | b.high}; }
INLINE Ints operator^(Ints a, Ints b) { return {a.low ^ b.low, a.high ^ b.high}; }
INLINE Ints operator~(Ints a) { return {~a.low, ~a.high}; }
INLINE Mask operator==(Ints a, Ints b) { return (a.low == b.low) & (a.high == b.high); }
INLINE Mask operator!=(Ints a, Ints b) { return ~(a == b); }
INLINE Mask operator<(Ints a, Ints b) { return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low)); }
INLINE Mask operator>(Ints a, Ints b) { return b < a; }
INLINE Mask operator<=(Ints a, Ints b) { return ~(b < a); }
INLINE Mask operator>=(Ints a, Ints b) { return ~(a < b); }
INLINE Ints where(Mask test, Ints a, Ints b) { return {test != 0 ? a.low : b.low, test != 0 ? a.high : b.high}; }
INLINE Ints permuted(Ints v, Mask from) { return {permuted(v.low, from), permuted(v.high, from)}; }
INLINE Ints maximum(Ints a, Ints b) { return where(a < b, b, a); }
INLINE Ints minimum(Ints a, Ints b) { return where(a < b, a, b); }
INLINE Ints abs(Ints x) { return where(x.high < 0, -x, x); }

//# plus
INLINE Ints plus(Ints a, Ints b) { return a + b; }

//# steps
INLINE Ints steps(long long step) { return Ints::from([=](int k) { return k * step; }); }

//# load_ints
INLINE Ints load_ints(const long long* from, long long step, int n) {
  return {load_strided((const unsigned*)from, 2 * step, n), load_strided((const int*)from + 1, 2 * step, n)};
}

//# store_ints
INLINE void store_ints(long long* to, long long step, Ints v, int n) {
  for (int k = 0; k < n; k++) to[k * step] = v[k];
}

//# gather
template <class T> INLINE auto gather(const T* from, Ints offsets, int n) {
  if constexpr (sizeof(T) == 8) return Ints::from([=](int k) { return k < n ? from[offsets[k]] : 0; });
  else {
    Vector<T> v{};
    for (int k = 0; k < n; k++) v[k] = from[offsets[k]];
    return v;
  }
}

//# from_libm
#define from_libm(name, ...) each_lane([](auto... lane) { return __builtin_##name(lane...); }, __VA_ARGS__)
