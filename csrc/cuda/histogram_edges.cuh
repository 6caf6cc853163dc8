// Makes a histogram's edges on the device, so that an automatic range never waits for the host.
#pragma once

#include "cuda/binner.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace tx::cuda {

constexpr int kHistogramThreads = 256;

// The largest value and the largest negated one. NaN counts as infinity.
struct Extremes {
  double high = -HUGE_VAL, negated_low = -HUGE_VAL;

  TX_DEVICE void include(const Extremes& other) {
    high = fmax(high, other.high), negated_low = fmax(negated_low, other.negated_low);
  }

  // Gives every lane the warp's result.
  TX_DEVICE Extremes of_warp() const {
    return {reduce_lanes(high, kWarpSize, Max{}), reduce_lanes(negated_low, kWarpSize, Max{})};
  }
};

template <class K>
__global__ void __launch_bounds__(kHistogramThreads)
    find_extremes(const __grid_constant__ HistogramParams p, Extremes* of_blocks) {
  const uint64_t groups = GroupOfSlice::groups(p.walk), total = groups * p.slices;
  const uint64_t threads = uint64_t(gridDim.x) * kHistogramThreads;
  K high = -HUGE_VALF, low = HUGE_VALF;
  for (uint64_t i = blockIdx.x * kHistogramThreads + threadIdx.x; i < total; i += threads) {
    const uint64_t slice = p.slices > 1 ? i / groups : 0;
    const GroupOfSlice group(p.walk, p.walk.kept[slice], i - slice * groups);
    K keys[kGroup];
    read_group(p.input.at(group.offsets.left), group.count, keys);
#pragma unroll
    for (const K x : keys) high = x == x ? fmax(high, x) : HUGE_VALF, low = fmin(low, x);
  }
  Extremes found = Extremes{high, -low}.of_warp();
  Extremes* const of_warps = reinterpret_cast<Extremes*>(shared_memory());
  if (lane_index() == 0) of_warps[warp_index()] = found;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kHistogramThreads / kWarpSize; ++warp) found.include(of_warps[warp]);
  of_blocks[blockIdx.x] = found;
}

// Writes the edges unless they were given, and their keys, and zeros `cleared` words of the
// histogram.
template <class K>
__global__ void __launch_bounds__(kHistogramThreads)
    prepare(const __grid_constant__ HistogramParams p, const Extremes* extremes, int blocks,
            K* keys, int64_t cleared) {
  const Bins& bins = p.bins;
  double low = bins.low, high = bins.high;
  if (bins.source == EdgeSource::Data) {
    Extremes found;
    for (int i = lane_index(); i < blocks; i += kWarpSize) found.include(extremes[i]);
    found = found.of_warp();
    const bool finite = fmax(found.high, found.negated_low) < HUGE_VAL;
    if (blockIdx.x == 0 && threadIdx.x == 0) TX_DEVICE_ASSERT(finite, "histogram: " TX_NO_RANGE);
    low = blocks && finite ? -found.negated_low : 0, high = blocks && finite ? found.high : 1;
  }
  const Row edges{bins.edges, 1, bins.dtype};
  const int64_t first = blockIdx.x * kHistogramThreads + threadIdx.x,
                threads = gridDim.x * kHistogramThreads;
  for (int64_t i = first; i <= bins.count; i += threads) {
    if (bins.source != EdgeSource::Given) write(edges, i, bins.even_edge(low, high, double(i)));
    const auto edge = read_number<ExactEdge<K>>(edges, i);
    if (bins.source == EdgeSource::Given && i > 0) {
      TX_DEVICE_ASSERT(read_number<ExactEdge<K>>(edges, i - 1) <= edge,
                       "histogram: " TX_UNSORTED_EDGES);
    }
    keys[i] = bins.key_of_edge<K>(edge, i);
  }
  for (int64_t i = first; i < cleared; i += threads)
    reinterpret_cast<uint32_t*>(p.hist.data)[i] = 0;
}

// Enough blocks to fill the card, or fewer for this many threads.
inline int64_t resident_blocks(const Device& device, int64_t threads) {
  return clamp(ceil_div(threads, kHistogramThreads), 1, 8 * multiprocessors(device));
}

// Returns the edges as keys.
template <class K>
const K* prepare_edges(const HistogramParams& p, bool clears, const Device& device) {
  Extremes* extremes = nullptr;
  int blocks = 0;
  if constexpr (std::is_floating_point_v<K>) {
    if (p.bins.source == EdgeSource::Data && p.walk.size()) {
      blocks = resident_blocks(device, GroupOfSlice::groups(p.walk) * p.slices);
      extremes = device.scratch<Extremes>(blocks);
      constexpr int kShared = kHistogramThreads / kWarpSize * sizeof(Extremes);
      launch(find_extremes<K>, {blocks, kHistogramThreads, kShared}, device, p, extremes);
    }
  }
  K* const keys = device.scratch<K>(p.bins.count + 1);
  const int64_t cleared = clears ? p.slices * p.columns * size_of(p.hist.dtype) / 4 : 0;
  const Grid grid{resident_blocks(device, std::max<int64_t>(cleared, p.bins.count + 1)),
                  kHistogramThreads};
  launch(prepare<K>, grid, device, p, extremes, blocks, keys, cleared);
  return keys;
}

}  // namespace tx::cuda
