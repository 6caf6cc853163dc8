// Vector conversions between float32 and the 16-bit types, rounding to nearest even.
#pragma once

#include "cpu/simd.h"

namespace tx::cpu {

using Floats = Vec<float>;
using FloatBits = Vec<uint32_t>;
using HalfBits = Vec<uint16_t, kLanes<float>>;

TX_INLINE HalfBits narrow(FloatBits bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (HalfBits)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),
                                    _mm256_extracti128_si256((__m256i)bits, 1));
#else
  return __builtin_convertvector(bits, HalfBits);
#endif
}

struct BFloat16 {
  static TX_INLINE Floats decode(HalfBits half) {
    return (Floats)((FloatBits)widen<float>(half) << 16);
  }
  static TX_INLINE HalfBits encode(Floats x) { return narrow(round(x) >> 16); }

  // Two neighbours in memory fill one lane, so parting or joining them takes no shuffle.
  static TX_INLINE Floats first_of(FloatBits pairs) { return (Floats)(pairs << 16); }
  static TX_INLINE Floats second_of(FloatBits pairs) { return (Floats)(pairs & 0xFFFF0000); }
  static TX_INLINE FloatBits pair(Floats first, Floats second) {
    return round(first) >> 16 | (round(second) & 0xFFFF0000);
  }

 private:
  // The result is in the high half of each lane.
  static TX_INLINE FloatBits round(Floats x) {
    const FloatBits bits = (FloatBits)x;
    return x == x ? bits + 0x7FFF + ((bits >> 16) & 1) : splat(0x7FC00000u);
  }
};

struct Float16 {
#if defined(__AVX512F__)
  static TX_INLINE Floats decode(HalfBits half) {
    return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)half);
  }
  static TX_INLINE HalfBits encode(Floats x) {
    return (HalfBits)_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT);
  }
#elif defined(__F16C__)
  static TX_INLINE Floats decode(HalfBits half) { return _mm256_cvtph_ps((__m128i)half); }
  static TX_INLINE HalfBits encode(Floats x) {
    return (HalfBits)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }
#else
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;

  // Denormal halves are multiples of 2^-24, which is also the spacing of floats just above 0.5.
  static TX_INLINE Floats decode(HalfBits half) {
    const FloatBits bits = (FloatBits)widen<float>(half), magnitude = bits & 0x7FFF;
    const FloatBits denormal = (FloatBits)((Floats)((FloatBits)splat(0.5f) + magnitude) - 0.5f);
    FloatBits result = (magnitude << 13) + kBiasGap;
    result = magnitude >= 0x7C00 ? result + kBiasGap : result;
    return (Floats)((magnitude < 0x400 ? denormal : result) | (bits & 0x8000) << 16);
  }
  static TX_INLINE HalfBits encode(Floats x) {
    const FloatBits bits = (FloatBits)x & 0x7FFFFFFF;
    const Floats magnitude = (Floats)bits;
    const FloatBits denormal = (FloatBits)(magnitude + 0.5f) - (FloatBits)splat(0.5f);
    FloatBits result = (bits - kBiasGap + 0xFFF + ((bits >> 13) & 1)) >> 13;
    result = magnitude < 0x1p-14f ? denormal : result;
    result = magnitude >= 65520.0f ? splat(0x7C00u) : result;
    return narrow((x == x ? result : splat(0x7E00u)) | ((FloatBits)x >> 16 & 0x8000));
  }
#endif
};

}  // namespace tx::cpu
