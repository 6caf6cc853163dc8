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

// Combines each run of `threads` threads, which are whole warps or a power of two within one.
// `team` is the caller's run, and `results` has room for each warp. The whole block must call it.
template <class T, class Combine>
TX_DEVICE T reduce_team(T value, int threads, int team, T* results, Combine combine) {
  if (threads <= kWarpSize) return reduce_lanes(value, threads, combine);
  value = reduce_lanes(value, kWarpSize, combine);
  if (lane_index() == 0) results[warp_index()] = value;
  __syncthreads();
  const int warps = threads / kWarpSize;
  value = results[team * warps];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, results[team * warps + warp]);
  __syncthreads();
  return value;
}

}  // namespace tx::cuda
