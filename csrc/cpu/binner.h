// Finds the slots of keys, a vector at a time.
//
// Where the edges are about even, a key's position (key - low) * scale gives its bin. That position
// never falls as the key rises, even after rounding. So a key whose position is further from a
// whole number than any edge's needs no look at the edges, and any other key needs only the nearest
// one. Uneven edges get a binary search.
#pragma once

#include <stdexcept>
#include <string>

#include "common/bins.h"
#include "cpu/rows.h"

namespace tx::cpu {

// A row of any real type as K: in place, or converted into `buffer`.
template <class K>
const K* read_numbers(const Row& row, int64_t size, K* buffer) {
  if constexpr (std::is_floating_point_v<K>) {
    if (is_floating(row.dtype)) return read(row, size, buffer);
  }
  const K* numbers = buffer;
  with_integer_type(row.dtype, [&]<class E>(E) {
    const E* __restrict const from = reinterpret_cast<const E*>(row.data);
    const int64_t step = row.step;
    if (step != 1) {
      for (int64_t i = 0; i < size; ++i) buffer[i] = from[i * step];
    } else if (std::is_same_v<E, K>) {
      numbers = reinterpret_cast<const K*>(from);
    } else {
      std::copy_n(from, size, buffer);
    }
  });
  return numbers;
}

template <class K>
class Binner {
 public:
  Binner(const Bins& bins, const char* op) : bins_(bins), edges_(bins.count + 1) {
    if (!copy_sorted_edges()) convert_edges(op);
    if constexpr (std::is_floating_point_v<K>) measure_evenness();
  }

  // `slots` needs room for whole vectors.
  void find(const K* keys, int64_t size, int32_t* slots) const {
    if constexpr (std::is_floating_point_v<K>) {
      if (even_)
        return bins_.right ? find_even<true>(keys, size, slots)
                           : find_even<false>(keys, size, slots);
    }
    search(keys, size, slots);
  }

 private:
  using Keys = Vec<K>;
  using Slots = Vec<int32_t, kLanes<K>>;

  // The usual case, in which the edges are keys already.
  bool copy_sorted_edges() {
    if (!std::is_floating_point_v<K> || bins_.dtype != kDtype<K>) return false;
    const K* const edges = reinterpret_cast<const K*>(bins_.edges);
    std::copy_n(edges, bins_.count + 1, +edges_);
    int unsorted = 0;
    for (int i = 0; i < bins_.count; ++i) unsorted |= !(edges[i] <= edges[i + 1]);
    return !unsorted;
  }

  void convert_edges(const char* op) {
    const Bins& bins = bins_;
    constexpr int kChunk = 256;
    ExactEdge<K> buffer[kChunk], previous{};
    for (int first = 0; first <= bins.count; first += kChunk) {
      const int size = std::min(kChunk, bins.count + 1 - first);
      const auto* edges = read_numbers(Row{bins.edges, 1, bins.dtype}.from(first), size, buffer);
      for (int i = first; i < first + size; previous = *edges++, ++i) {
        if (i > 0 && !(previous <= *edges)) {
          throw std::runtime_error(std::string(op) + ": " TX_UNSORTED_EDGES ", got " +
                                   std::to_string(previous) + " then " + std::to_string(*edges) +
                                   " at index " + std::to_string(i));
        }
        edges_[i] = bins.key_of_edge<K>(*edges, i);
      }
    }
  }

  // The outermost edges are tested directly, so keys beside them are kept well inside.
  struct Scale {
    Keys low, factor, lowest, highest;

    TX_INLINE Keys position(Keys x) const { return min(max((x - low) * factor, lowest), highest); }
  };
  Scale scale() const {
    const K low = edges_[0], count = bins_.count;
    return {splat(low), splat(count / (edges_[bins_.count] - low)), splat(K(0.75)),
            splat(count - K(0.75))};
  }

  void measure_evenness() {
    if (bins_.count < 2 || bins_.count > 1 << 20) return;  // a float32 position needs its fraction
    const Scale scale = this->scale();
    margin_ = max_over<K>(bins_.count - 1, [&](int64_t i, auto extent) {
      const Keys error =
          scale.position(load(edges_ + 1 + i, extent)) - (lane_indices<K>() + K(1 + i));
      return max(error, -error);
    });
    even_ = margin_ < K(0.25) && scale.factor[0] > 0 && scale.factor[0] < kInfinity<K>;
  }

  // Replaces the bins of keys that lie in none.
  template <class V>
  static TX_INLINE V or_outside(V bin, Keys x, Keys low, Keys high, const Bins& bins) {
    using S = Scalar<V>;
    bin = x < low ? splat(S(bins.below())) : bin;
    bin = x > high ? splat(S(bins.above())) : bin;
    return x != x ? splat(S(bins.not_a_number())) : bin;
  }

  template <bool Right>
  void find_even(const K* keys, int64_t size, int32_t* slots) const {
    constexpr K kRounder = K(int64_t{3} << (std::numeric_limits<K>::digits - 2));
    const Bins bins{bins_.count, Right};
    const Scale scale = this->scale();
    const K* const edges = edges_;
    const Keys high = splat(edges[bins.count]), margin = splat(margin_);
    for_each_vector<K>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      __builtin_prefetch(keys + i + 4096 / sizeof(K));  // or memory would idle during the counting
      const Keys x = load(keys + i, extent), position = scale.position(x);
      const Keys nearest = position + kRounder - kRounder, distance = position - nearest;
      Keys bin = distance > 0 ? nearest : nearest - 1;
      if (any_at_most(max(distance, -distance), margin)) {
        const Keys edge = gather(edges, __builtin_convertvector(nearest, Slots));
        bin = bins.passes(x, edge) ? nearest : nearest - 1;
      }
      store(slots + i, __builtin_convertvector(or_outside(bin, x, scale.low, high, bins), Slots));
    });
  }

  // One step for all the keys at a time, so that no load waits for the one before.
  void search(const K* keys, int64_t size, int32_t* slots) const {
    const Bins bins = bins_;
    const K* const edges = edges_;
    std::fill_n(slots, round_up(size, kLanes<K>), 0);
    for (int candidates = bins.count, half; (half = candidates / 2); candidates -= half) {
      for_each_vector<K>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
        const Slots bin = load<int32_t, kLanes<K>>(slots + i);
        const auto passed = bins.passes(load(keys + i, extent), gather(edges + half, bin));
        store(slots + i, bin + (__builtin_convertvector(passed, Slots) & half));
      });
    }
    const Keys low = splat(edges[0]), high = splat(edges[bins.count]);
    for_each_vector<K>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      const auto bin =
          __builtin_convertvector((load<int32_t, kLanes<K>>(slots + i)), Vec<IntFor<K>>);
      store(slots + i, __builtin_convertvector(
                           or_outside(bin, load(keys + i, extent), low, high, bins), Slots));
    });
  }

  const Bins bins_;
  const Buffer<K> edges_;
  bool even_ = false;
  K margin_ = 0;
};

}  // namespace tx::cpu
