// Element types and integer helpers that every kernel uses.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define TX_SHARED __host__ __device__ __forceinline__
#else
#define TX_SHARED inline __attribute__((always_inline))
#endif

namespace tx {

enum class Dtype : int { Float32, Float64, BFloat16, Float16, Bool };

TX_SHARED constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::Float32 ? 4 : dtype == Dtype::Float64 ? 8 : dtype == Dtype::Bool ? 1 : 2;
}

// The type in which kernels compute on a given element type.
TX_SHARED constexpr Dtype accumulator_of(Dtype dtype) {
  return dtype == Dtype::Float64 ? Dtype::Float64 : Dtype::Float32;
}

// Calls body(T{}) with the compute type for `dtype`.
template <class Body>
void with_compute_type(Dtype dtype, Body body) {
  dtype == Dtype::Float64 ? body(double{}) : body(float{});
}

TX_SHARED constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
TX_SHARED constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

TX_SHARED constexpr int64_t clamp(int64_t n, int64_t low, int64_t high) {
  return n < low ? low : n > high ? high : n;
}

}  // namespace tx
