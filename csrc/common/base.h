// Element types and integer helpers that every kernel uses.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define TX_SHARED __host__ __device__ __forceinline__
#define TX_INLINE_LAMBDA
#define TX_UNROLL _Pragma("unroll")
#else
#define TX_SHARED inline __attribute__((always_inline))
#define TX_INLINE_LAMBDA __attribute__((always_inline))
#define TX_UNROLL _Pragma("GCC unroll 16")
#endif

namespace tx {

enum class Dtype : int {
  Float32,
  Float64,
  BFloat16,
  Float16,
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64
};

// The most axes that a kernel takes, after merging those that memory allows.
constexpr int kMaxAxes = 16;

TX_SHARED constexpr bool is_floating(Dtype dtype) { return dtype < Dtype::Bool; }

TX_SHARED constexpr int size_of(Dtype dtype) {
  return 0x8844221112284 >> 4 * int(dtype) & 15;  // a digit for each type, the first one last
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

// Calls body(E{}) with the stored type of a bool or an integer.
template <class Body>
TX_SHARED void with_integer_type(Dtype dtype, Body body) {
  if (dtype == Dtype::Int64) return body(int64_t{});
  if (dtype == Dtype::Int32) return body(int32_t{});
  if (dtype == Dtype::Int16) return body(int16_t{});
  if (dtype == Dtype::Int8) return body(int8_t{});
  if (dtype == Dtype::UInt64) return body(uint64_t{});
  if (dtype == Dtype::UInt32) return body(uint32_t{});
  dtype == Dtype::UInt16 ? body(uint16_t{}) : body(uint8_t{});
}

TX_SHARED constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
TX_SHARED constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

TX_SHARED constexpr int64_t clamp(int64_t n, int64_t low, int64_t high) {
  return n < low ? low : n > high ? high : n;
}

}  // namespace tx
