// A task takes a share of one slice, a chunk at a time: vectors find the slots, and a scalar loop
// adds to the task's own tables. Neighbouring values go to different tables, so that a popular bin
// does not make each addition wait for the last.
#include "histogram.h"

#include <vector>

#include "cpu/binner.h"
#include "cpu/walk.h"

namespace tx::cpu {
namespace {

constexpr int64_t kChunk = 512;

int64_t workers_for(const HistogramParams& p) { return threads_for(p.walk.size(), 16384); }

// Calls body(offsets, size) on a share of the chunks of all slices, taken in order.
template <class Body>
void for_each_chunk(const Walk& walk, int64_t share, int64_t shares, Body body) {
  const Chunks chunks(walk.summed, walk.inner, kChunk);
  const int64_t count = chunks.count(), total = count * walk.kept.size;
  const int64_t begin = total * share / shares, end = total * (share + 1) / shares;
  for (int64_t slice = begin / count; slice * count < end; ++slice) {
    const Offsets start = walk.kept[slice];
    chunks.for_each(std::max<int64_t>(begin - slice * count, 0),
                    std::min(end - slice * count, count),
                    [&](Offsets at, int64_t size, bool) { body(start.plus(at), size); });
  }
}

template <class K>
std::pair<double, double> range_of(const HistogramParams& p, const char* op) {
  if (p.walk.size() == 0) return {0, 1};
  struct Found {
    K low = kInfinity<K>, high = -kInfinity<K>, poison = 0;
  };
  std::vector<Found> found(workers_for(p));
  run_workers(found.size(), [&](int64_t worker) {
    Found mine;
    alignas(64) K buffer[kChunk];
    for_each_chunk(p.walk, worker, found.size(), [&](Offsets at, int64_t size) {
      const K* const keys = read_numbers(p.input.at(at.left), size, buffer);
      const auto times = [&](K factor) {
        return [=](int64_t i, auto extent) { return load(keys + i, extent) * factor; };
      };
      mine.high = std::max(mine.high, max_over<K>(size, times(1)));
      mine.low = std::min(mine.low, -max_over<K>(size, times(-1)));
      mine.poison += sum_over<K>(size, times(0));  // NaN unless all are finite
    });
    found[worker] = mine;
  });
  Found all;
  for (const Found& each : found) {
    all = {std::min(all.low, each.low), std::max(all.high, each.high), all.poison + each.poison};
  }
  if (all.poison != 0) throw std::runtime_error(std::string(op) + ": " TX_NO_RANGE);
  return {all.low, all.high};
}

// By value, so that what the edges have in common is worked out once.
void write_even_edges(const Bins bins, double low, double high) {
  with_compute_type(bins.dtype, [&]<class T>(T) {
    for_each_vector<double>(bins.count + 1, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      const Vec<double> edges = bins.even_edge(low, high, lane_indices<double>() + double(i));
      store(reinterpret_cast<T*>(bins.edges) + i,
            __builtin_convertvector(edges, Vec<T, kLanes<double>>), extent);
    });
  });
}

// One task's totals. Total is int64 for counts, and float64 for weights.
template <class Total>
class Tally {
 public:
  static constexpr int kTables = 8;

  // More tables pay only if they stay in cache, and are cheap to clear beside the counting.
  Tally(int slots, int64_t values)
      : slots_(slots),
        stride_(slots <= 1100 && values > 32 * slots ? slots | 8 : 0),
        totals_(slots + (kTables - 1) * stride_) {}

  void clear() { std::fill_n(+totals_, slots_ + (kTables - 1) * stride_, Total{0}); }

  template <class Amount>
  TX_INLINE void add(const int32_t* slots, int64_t size, Amount amount) {
    Total* tables[kTables];
    for (int t = 0; t < kTables; ++t) tables[t] = totals_ + t * stride_;
    int64_t i = 0;
    for (; i + kTables <= size; i += kTables) {
#pragma GCC unroll 8
      for (int t = 0; t < kTables; ++t) tables[t][uint32_t(slots[i + t])] += amount(i + t);
    }
    for (; i < size; ++i) tables[0][slots[i]] += amount(i);
  }

  void add(int32_t slot, Total amount) { totals_[slot] += amount; }

  // Adds the other tables to the first, and returns it.
  Total* finish() {
    for (int t = 1; stride_ && t < kTables; ++t)
      add_row<Total>(totals_ + t * stride_, slots_, totals_);
    return totals_;
  }

 private:
  int slots_, stride_;
  Buffer<Total> totals_;
};

template <class K>
bool all_equal(const K* keys, int64_t size) {
  return keys[0] == keys[size - 1] && std::memcmp(keys, keys + 1, (size - 1) * sizeof(K)) == 0;
}

template <class K, class Total>
void tally_chunk(const HistogramParams& p, const Binner<K>& binner, Offsets at, int64_t size,
                 Tally<Total>& tally) {
  alignas(64) K buffer[kChunk];
  alignas(64) int32_t slots[kChunk];
  const K* const keys = read_numbers(p.input.at(at.left), size, buffer);
  if constexpr (std::is_integral_v<Total>) {
    const bool constant = all_equal(keys, size);  // as in padding, masks and dead units
    binner.find(keys, constant ? 1 : size, slots);
    if (constant || all_equal(slots, size)) return tally.add(slots[0], size);
    tally.add(slots, size, [](int64_t) { return 1; });
  } else {
    alignas(64) double converted[kChunk];
    const double* const weights = read_numbers(p.weights.at(at.right), size, converted);
    binner.find(keys, size, slots);
    tally.add(slots, size, [&](int64_t i) { return weights[i]; });
  }
}

template <class K, class Total>
void tally_slices(const HistogramParams& p, const Binner<K>& binner) {
  const Chunks chunks(p.walk.summed, p.walk.inner, kChunk);
  const int slots = p.bins.slots();
  const int64_t values = p.walk.size() / p.slices, wanted = workers_for(p);
  // Each split has tables of its own, which must stay small beside its share of the input.
  const int64_t splits = clamp(values / 16 / slots, 1, splits_for(p.slices, wanted));
  const int64_t tasks = p.slices * splits;
  const auto write_slice = [&](int64_t slice, const Total* totals) {
    const Row row = p.hist.at(p.walk.kept[slice].result);
    if constexpr (std::is_integral_v<Total>) {
      std::copy_n(totals, p.columns, reinterpret_cast<Total*>(row.data));
    } else {
      convert_to(row, p.columns, totals);
    }
  };
  const Buffer<Total> partials(splits > 1 ? tasks * slots : 0);
  share_rows(std::min(wanted, tasks), tasks, [&](int64_t, int64_t begin, int64_t end) {
    Tally<Total> tally(slots, values / splits);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t slice = task / splits, split = task % splits, count = chunks.count();
      const Offsets start = p.walk.kept[slice];
      tally.clear();
      chunks.for_each(count * split / splits, count * (split + 1) / splits,
                      [&](Offsets at, int64_t size, bool) {
                        tally_chunk(p, binner, start.plus(at), size, tally);
                      });
      splits == 1 ? write_slice(slice, tally.finish())
                  : void(std::copy_n(tally.finish(), slots, partials + task * slots));
    }
  });
  for (int64_t slice = 0; splits > 1 && slice < p.slices; ++slice) {
    Total* const totals = partials + slice * splits * slots;
    for (int64_t split = 1; split < splits; ++split) add_row(totals + split * slots, slots, totals);
    write_slice(slice, totals);
  }
}

template <class K, class T>
void spread_gradients(const HistogramParams& p, const Binner<K>& binner) {
  const int64_t workers = workers_for(p);
  run_workers(workers, [&](int64_t worker) {
    alignas(64) K buffer[kChunk];
    alignas(64) int32_t slots[kChunk];
    for_each_chunk(p.walk, worker, workers, [&](Offsets at, int64_t size) {
      binner.find(read_numbers(p.input.at(at.left), size, buffer), size, slots);
      const T* const from = reinterpret_cast<const T*>(p.hist.data) + at.result;
      T* const to = reinterpret_cast<T*>(p.weights.data) + at.right;
      const int64_t step = p.weights.step, columns = p.columns;
      for (int64_t i = 0; i < size; ++i) to[i * step] = slots[i] < columns ? from[slots[i]] : 0;
    });
  });
}

}  // namespace
}  // namespace tx::cpu

void tx::histogram_forward(const HistogramParams& p, const Device& device) {
  using namespace cpu;
  with_key_type(p.input.dtype, p.bins.dtype, [&]<class K>(K) {
    if (p.bins.source == EdgeSource::Range) write_even_edges(p.bins, p.bins.low, p.bins.high);
    if constexpr (std::is_floating_point_v<K>) {
      if (p.bins.source == EdgeSource::Data) {
        const auto [low, high] = range_of<K>(p, device.op);
        write_even_edges(p.bins, low, high);
      }
    }
    const Binner<K> binner(p.bins, device.op);
    if (p.slices == 0) return;  // the histogram has no memory, and memset takes no null pointer
    if (p.walk.size() == 0) return write_zeros(p.hist, p.slices * p.columns);
    p.weights.data ? tally_slices<K, double>(p, binner) : tally_slices<K, int64_t>(p, binner);
  });
}

void tx::histogram_backward(const HistogramParams& p, const Device& device) {
  using namespace cpu;
  with_key_type(p.input.dtype, p.bins.dtype, [&]<class K>(K) {
    const Binner<K> binner(p.bins, device.op);
    with_compute_type(p.hist.dtype, [&]<class T>(T) { spread_gradients<K, T>(p, binner); });
  });
}
