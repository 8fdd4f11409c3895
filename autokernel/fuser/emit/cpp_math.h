// Elementary functions on vectors of floats, each within a few units in the last place.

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

//# from_libm
#define from_libm(name, ...) each_lane([](auto... lane) { return __builtin_##name(lane...); }, __VA_ARGS__)
