// Running sums and products. `along` takes neighbours in a row, and `across` the next element of each of W rows.

//# Scan
// Floats accumulate in double, as in torch: the error does not grow with the length, and no partial product overflows.
template <bool PRODUCT> struct Scan {
  using Half = Vector<double, W / 2>;
  using Lanes = Vector<long long, W / 2>;
  union Doubles {
    Vector<double> all;
    Half half[2];
  };
  Half low = Half{} + PRODUCT, high = low;
  INLINE Half combine(Half a, Half b) { return PRODUCT ? a * b : a + b; }
  template <int STEP = 1> INLINE Half prefixes(Half v) {
    if constexpr (STEP == W / 2) return v;
    else {
      Lanes lanes;
      for (int k = 0; k < W / 2; k++) lanes[k] = k;
      return prefixes<2 * STEP>(lanes >= STEP ? combine(permuted(v, (lanes - STEP) & (W / 2 - 1)), v) : v);
    }
  }
  INLINE Half last(Half v) { return permuted(v, Lanes{} + (W / 2 - 1)); }
  __attribute__((always_inline)) Floats along(Floats v) {
    Doubles wide{as<double>(v)};
    Half first = prefixes(wide.half[0]), second = prefixes(wide.half[1]), middle = combine(low, last(first));
    wide.half[0] = combine(low, first), wide.half[1] = combine(middle, second);
    low = combine(middle, last(second));
    return as<float>(wide.all);
  }
  __attribute__((always_inline)) Floats across(Floats v) {
    Doubles wide{as<double>(v)};
    wide.half[0] = low = combine(low, wide.half[0]), wide.half[1] = high = combine(high, wide.half[1]);
    return as<float>(wide.all);
  }
};

//# IntScan
template <bool PRODUCT> struct IntScan {
  unsigned long long total = PRODUCT;
  Ints totals = to_ints((long long)PRODUCT);
  Ints along(Ints v) { return Ints::from([&](int k) { return total = PRODUCT ? total * v[k] : total + v[k]; }); }
  Ints across(Ints v) { return totals = PRODUCT ? totals * v : totals + v; }
};
