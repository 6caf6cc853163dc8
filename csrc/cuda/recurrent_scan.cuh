// Sequences go in tiles of 8. Where the weights about fit in shared memory, one block takes a tile
// through all its steps, with a warp for each 16 units and a barrier after each stage; what does
// not fit comes from the second-level cache. Larger layers get a launch for each stage of each
// step, with a warp for each tile of units and of sequences, and keep their states in global
// memory.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/recurrent_units.cuh"

namespace tx::cuda {

constexpr int kMaxScanWarps = 8, kScanThreads = kMaxScanWarps * kWarpSize;
constexpr int kTotalsPerTile = kTileSequences / 2;

template <class T>
struct ScanPlan {
  Packing packings[2];
  StateLayout layout;
  int64_t tiles;  // of sequences
  bool persistent;
  int64_t cached;
  Words* packed;
  T* states;  // unless persistent
  T* totals;  // (tiles * kTotalsPerTile, blocks, hidden)
};

// The block sets the states of a tile from the initial ones, or the final ones from them.
template <class E, class T>
TX_DEVICE void start_tile(const ScanParams& p, const StateLayout& layout, int64_t tile, T* states) {
  for (int i = threadIdx.x; i < kTileSequences * layout.stride; i += blockDim.x) {
    const int64_t row = tile * kTileSequences + i / layout.stride;
    int column = i % layout.stride;
    if (!p.backward && column >= layout.passed[0])
      column = column - layout.passed[0] < layout.c ? column - layout.passed[0] : layout.stride;
    const Strided& initial = p.initial[column >= layout.c];
    if (column >= layout.c) column -= layout.c;
    states[i] = row < initial.rows && column < initial.columns
                    ? widen(element<E>(initial[row], column))
                    : 0;
  }
}

template <class E, class T>
TX_DEVICE void finish_tile(const ScanParams& p, const StateLayout& layout, int64_t tile,
                           const T* states) {
  for (int i = threadIdx.x; i < kTileSequences * layout.passed[0]; i += blockDim.x) {
    const int member = i / layout.passed[0], kept = i % layout.passed[0];
    const Strided& final = p.final[kept >= layout.c];
    const int64_t row = tile * kTileSequences + member,
                  column = kept >= layout.c ? kept - layout.c : kept;
    if (row < final.rows && column < final.columns)
      element<E>(final[row], column) = narrow<E>(states[member * layout.stride + kept]);
  }
}

// Packs the weights, clears the totals and checks the sequences.
template <class E>
__global__ void __launch_bounds__(kScanThreads)
    prepare_scan(const __grid_constant__ ScanParams p,
                 const __grid_constant__ ScanPlan<Accumulator<E>> plan) {
  const int64_t first = int64_t(blockIdx.x) * kScanThreads + threadIdx.x,
                threads = int64_t(gridDim.x) * kScanThreads;
  if constexpr (sizeof(E) <= 4) {
    for (int s = 0; s < p.stages; ++s) {
      const Packing& packing = plan.packings[s];
      for (int64_t i = packing.first + first; i < packing.end(); i += threads) {
        plan.packed[i] = packed_words<E>(p.stage[s], packing, i - packing.first);
      }
    }
  }
  for (int64_t i = first; i < plan.tiles * kTotalsPerTile * p.totals * p.hidden; i += threads)
    plan.totals[i] = 0;
  const Sequences& sequences = p.sequences;
  for (int64_t row = first; !p.backward && row < sequences.batch; row += threads) {
    const bool ends =
        !sequences.offsets || sequences.offsets[sequences.batch] == sequences.positions;
    TX_DEVICE_ASSERT(ends && sequences.is_valid(row),
                     "recurrent: lengths or offsets do not fit the input");
  }
}

template <class E, bool Starts>
__global__ void __launch_bounds__(kScanThreads)
    move_states(const __grid_constant__ ScanParams p,
                const __grid_constant__ ScanPlan<Accumulator<E>> plan) {
  auto* const states = plan.states + int64_t(blockIdx.x) * kTileSequences * plan.layout.stride;
  Starts ? start_tile<E>(p, plan.layout, blockIdx.x, states)
         : finish_tile<E>(p, plan.layout, blockIdx.x, states);
}

// Runs one phase, which is a stage of a step, or if persistent, all of them.
template <class E, class CellType>
__global__ void __launch_bounds__(kScanThreads, 1)
    scan_steps(const __grid_constant__ ScanParams p,
               const __grid_constant__ ScanPlan<Accumulator<E>> plan, int64_t phase) {
  using T = Accumulator<E>;
  const int warps = blockDim.x / kWarpSize;
  // Neighbouring warps of a stepwise launch read the same weights.
  const int64_t warp = int64_t(blockIdx.x) * warps + warp_index();
  const int64_t tile = plan.persistent ? blockIdx.x : warp % plan.tiles;
  const int first_units = plan.persistent ? warp_index() : warp / plan.tiles;

  Words* const cache = reinterpret_cast<Words*>(shared_memory());
  Sequencing<E> scan{p, plan.layout, plan.packings, {plan.packed, cache}};
  scan.states = plan.persistent ? reinterpret_cast<T*>(cache + plan.cached)
                                : plan.states + tile * kTileSequences * plan.layout.stride;
  scan.totals = plan.totals + (tile * kTotalsPerTile + lane_index() % 4) * p.totals * p.hidden;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t row = tile * kTileSequences + lane_index() % 4 * 2 + i;
    scan.tracks[i] = row < p.sequences.batch ? p.track(row) : Track{0, 0, -1};
  }
  const int longest = reduce_lanes(int(max(scan.tracks[0].length, scan.tracks[1].length)), 4,
                                   [](int a, int b) { return max(a, b); });
  int64_t end = int64_t(longest) * CellType::kStages + CellType::kBackward;

  if (plan.persistent) {
    for (int i = threadIdx.x; i < plan.cached; i += blockDim.x)
      copy_async(cache + i, plan.packed + i, true);
    start_tile<E>(p, plan.layout, tile, scan.states);
    wait_for_copies();
    __syncthreads();
  } else {
    end = min(end, phase + 1);
  }
  const CellShape shape(p);
  for (; phase < end; ++phase) {
    const auto run = [&]<int Stage>(std::integral_constant<int, Stage>) {
      for (int units = first_units; units < plan.packings[Stage].tiles; units += warps) {
        Units<E, CellType, Stage> at(scan, phase / CellType::kStages, units);
        CellType::template run<Stage>(shape, at);
        if (!plan.persistent) break;
      }
    };
    if constexpr (CellType::kStages == 2) {
      phase % 2 ? run(std::integral_constant<int, 1>{}) : run(std::integral_constant<int, 0>{});
    } else {
      run(std::integral_constant<int, 0>{});
    }
    if (plan.persistent) __syncthreads();
  }
  if (plan.persistent) finish_tile<E>(p, plan.layout, tile, scan.states);
}

// A warp for each total.
template <class E>
__global__ void __launch_bounds__(kScanThreads)
    write_totals(const __grid_constant__ ScanParams p,
                 const __grid_constant__ ScanPlan<Accumulator<E>> plan) {
  const int64_t width = p.totals * p.hidden,
                column = int64_t(blockIdx.x) * kMaxScanWarps + warp_index();
  if (column >= width) return;
  Accumulator<E> sum = 0;
  for (int64_t row = lane_index(); row < plan.tiles * kTotalsPerTile; row += kWarpSize)
    sum += plan.totals[row * width + column];
  sum = reduce_lanes(sum, kWarpSize, Add{});
  char* const target =
      lane_index() < 2 ? p.total_targets[column / p.hidden][lane_index()] : nullptr;
  if (target) reinterpret_cast<E*>(target)[column % p.hidden] = narrow<E>(sum);
}

template <class E>
void scan_elements(const ScanParams& p, const Device& device) {
  using T = Accumulator<E>;
  ScanPlan<T> plan{.layout = StateLayout::of(p),
                   .tiles = ceil_div(p.sequences.batch, kTileSequences)};
  int64_t words = 0;
  for (int s = 0; s < p.stages; ++s)
    words = (plan.packings[s] = Packing::of(p.stage[s], words)).end();
  const int64_t state_bytes = int64_t(kTileSequences) * plan.layout.stride * sizeof(T),
                limit = max_shared_bytes(device);
  plan.persistent = state_bytes <= limit / 2 && words * int64_t(sizeof(Words)) <= 3 * limit;
  if constexpr (sizeof(E) <= 4) {
    plan.packed = device.scratch<Words>(words);
    const int64_t room =
        plan.persistent && p.sequences.max_length > 1 ? (limit - state_bytes) / sizeof(Words) : 0;
    for (int s = 0; s < p.stages && room > plan.packings[s].first; ++s) {
      Packing& packing = plan.packings[s];
      packing.cached_chunks =
          std::min<int64_t>(packing.chunks, (room - packing.first) / packing.per_chunk() / 2 * 2);
      plan.cached = packing.first + packing.cached_chunks * packing.per_chunk();
    }
  }
  if (p.totals) plan.totals = device.scratch<T>(plan.tiles * kTotalsPerTile * p.totals * p.hidden);
  if (!plan.persistent)
    plan.states = device.scratch<T>(plan.tiles * kTileSequences * plan.layout.stride);
  const int64_t preparing = std::max({words, p.sequences.batch, plan.tiles * p.totals * p.hidden});
  launch(prepare_scan<E>,
         {clamp(preparing / kScanThreads, 1, 8 * multiprocessors(device)), kScanThreads}, device, p,
         plan);

  with_cell(p, [&]<class CellType>(CellType) {
    const auto kernel = scan_steps<E, CellType>;
    if (plan.persistent) {
      const int warps =
          std::min(std::max(plan.packings[0].tiles, plan.packings[1].tiles), kMaxScanWarps);
      return launch(kernel,
                    {plan.tiles, warps * kWarpSize, int(plan.cached * sizeof(Words) + state_bytes)},
                    device, p, plan, int64_t{0});
    }
    launch(move_states<E, true>, {plan.tiles, kScanThreads}, device, p, plan);
    for (int64_t phase = 0; phase < p.sequences.max_length * p.stages + p.backward; ++phase) {
      const int64_t total = plan.tiles * plan.packings[phase % p.stages].tiles;
      const int warps = clamp(total / multiprocessors(device), 1, kMaxScanWarps);
      launch(kernel, {ceil_div(total, warps), warps * kWarpSize}, device, p, plan, phase);
    }
    launch(move_states<E, false>, {plan.tiles, kScanThreads}, device, p, plan);
  });
  launch(write_totals<E>, {ceil_div(p.totals * p.hidden, kMaxScanWarps), kScanThreads}, device, p,
         plan);
}

}  // namespace tx::cuda
