// The element types as they lie in device memory.
#pragma once

#include <type_traits>

#include "common/base.h"

#define TX_DEVICE __device__ __forceinline__

namespace tx::cuda {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Keep {  // an element of a bool mask
  uint8_t bits;
};

template <class E>
using Accumulator = std::conditional_t<std::is_same_v<E, double>, double, float>;

template <class E>
constexpr Dtype kDtypeOf = std::is_same_v<E, BFloat16>  ? Dtype::BFloat16
                           : std::is_same_v<E, Float16> ? Dtype::Float16
                           : sizeof(E) == 4             ? Dtype::Float32
                                                        : Dtype::Float64;

// Neighbouring elements that move in one access.
template <class E, int Size>
struct alignas(sizeof(E) * Size < 16 ? sizeof(E) * Size : 16) Pack {
  E elements[Size];
};

}  // namespace tx::cuda
