// Vectors of T straight from and to rows of any float type and step, for kernels that touch each
// element once. A row is float64 exactly when T is. The branches are the same for a whole call, so
// they cost little beside memory, and save an instance of the kernel for each mix of types.
#pragma once

#include "common/rows.h"
#include "cpu/half.h"

namespace tx::cpu {

template <class T>
constexpr Dtype kDtype = sizeof(T) == 8 ? Dtype::Float64 : Dtype::Float32;

template <class T>
TX_INLINE bool is_computed_as(Dtype dtype) {
  return is_floating(dtype) && accumulator_of(dtype) == kDtype<T>;
}

// Calls body(dtype) with the type as a constant, which takes the branches out of a loop.
template <class T, class Body>
TX_INLINE void with_constant_type(Dtype dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::BFloat16) return body(std::integral_constant<Dtype, Dtype::BFloat16>{});
    if (dtype == Dtype::Float16) return body(std::integral_constant<Dtype, Dtype::Float16>{});
  }
  body(std::integral_constant<Dtype, kDtype<T>>{});
}

TX_INLINE int64_t lanes_in(Whole, int64_t lanes) { return lanes; }
TX_INLINE int64_t lanes_in(Part part, int64_t) { return part.lanes; }

// The stored elements of a row from `i` on. Missing lanes may hold anything.
template <class Stored, int Lanes, class Extent>
TX_INLINE Vec<Stored, Lanes> load_stored(const Row& row, int64_t i, Extent extent) {
  const Stored* const from = reinterpret_cast<const Stored*>(row.data) + i * row.step;
  if (row.step == 1) [[likely]]
    return load<Stored, Lanes>(from, extent);
  if (row.step == 0) return *from - Vec<Stored, Lanes>{};
  Vec<Stored, Lanes> stored{};
#pragma GCC unroll 16
  for (int lane = 0; lane < Lanes; ++lane) {
    if (lane < lanes_in(extent, Lanes)) stored[lane] = from[lane * row.step];
  }
  return stored;
}

template <class V, class Extent>
TX_INLINE void store_stored(const Row& row, int64_t i, V stored, Extent extent) {
  Scalar<V>* const to = reinterpret_cast<Scalar<V>*>(row.data) + i * row.step;
  if (row.step == 1) [[likely]]
    return store(to, stored, extent);
  for (int lane = 0; lane < lanes_in(extent, kLanesOf<V>); ++lane)
    to[lane * row.step] = stored[lane];
}

template <class T, class Extent>
TX_INLINE Vec<T> load_as(const Row& row, int64_t i, Extent extent) {
  if constexpr (std::is_same_v<T, float>) {
    if (row.dtype != Dtype::Float32) {
      const HalfBits bits = load_stored<uint16_t, kLanes<float>>(row, i, extent);
      return row.dtype == Dtype::BFloat16 ? BFloat16::decode(bits) : Float16::decode(bits);
    }
  }
  return load_stored<T, kLanes<T>>(row, i, extent);
}

template <class T>
TX_INLINE T scalar_as(const Row& row, int64_t i) {
  if (size_of(row.dtype) == sizeof(T)) return reinterpret_cast<const T*>(row.data)[i * row.step];
  const HalfBits bits = {reinterpret_cast<const uint16_t*>(row.data)[i * row.step]};
  return (row.dtype == Dtype::BFloat16 ? BFloat16::decode(bits) : Float16::decode(bits))[0];
}

template <class V, class Extent>
TX_INLINE void store_as(const Row& row, int64_t i, V values, Extent extent) {
  if constexpr (std::is_same_v<V, Floats>) {
    if (row.dtype != Dtype::Float32) {
      const bool brain = row.dtype == Dtype::BFloat16;
      return store_stored(row, i, brain ? BFloat16::encode(values) : Float16::encode(values),
                          extent);
    }
  }
  store_stored(row, i, values, extent);
}

}  // namespace tx::cpu
