#pragma once

#include <numbers>

#include "cpu/simd.h"

namespace tx::cpu {

// For x that is finite, positive and not denormal. NaN stays NaN.
template <class V>
TX_INLINE V log_positive(V x) {
  using T = Scalar<V>;
  using Int = IntFor<T>;
  using Bits = Vec<std::make_unsigned_t<Int>>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1, kTerms = sizeof(T) == 4 ? 5 : 11;
  // x = 2^n m, with m between 1 / sqrt(2) and sqrt(2).
  constexpr auto kLowest = std::bit_cast<Scalar<Bits>>(std::numbers::sqrt2_v<T> / 2);
  const Vec<Int> n = (Vec<Int>)((Bits)x - kLowest) >> kMantissa;
  const V m = (V)((Bits)x - ((Bits)n << kMantissa));
  // log(m) = 2 atanh(r), and |r| is below 0.172.
  const V r = (m - 1) / (m + 1), square = r * r;
  V series = splat(T{2} / (2 * kTerms - 1));
#pragma GCC unroll 16
  for (int i = kTerms - 2; i >= 0; --i) series = series * square + T{2} / (2 * i + 1);
  return fma(series, r, fma(__builtin_convertvector(n, V), splat(std::numbers::ln2_v<T>), x - x));
}

}  // namespace tx::cpu
