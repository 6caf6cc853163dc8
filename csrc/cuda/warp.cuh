#pragma once

#include "cuda/ptx.cuh"

namespace tx::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

TX_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
TX_DEVICE int warp_index() { return threadIdx.x / kWarpSize; }

struct Add {
  template <class T>
  TX_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {  // skips NaN
  TX_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  TX_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

// Combines each aligned run of `lanes` lanes, a power of two. The whole warp must call it.
template <class T, class Combine>
TX_DEVICE T reduce_lanes(T value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace tx::cuda
