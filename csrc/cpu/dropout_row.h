#pragma once

#include "common/dropout_bits.h"
#include "cpu/rows.h"

namespace tx::cpu {

// The dropout factors (0 or the gain) of a stretch of one row.
template <class T>
class DropoutRow {
 public:
  DropoutRow(const DropoutRule& rule, int64_t max_size)
      : rule_(rule), draws_(rule ? max_size : 0) {}

  // Returns factors(i), the vector for columns first + i onwards. `first` must be even.
  TX_INLINE auto draw(RowKey key, int64_t first, int64_t size) const {
    uint16_t* draws = draws_;
    Vec<uint32_t> pairs = lane_indices<uint32_t>() + uint32_t(first / 2);
    for (int64_t i = 0; i < size; i += kLanes<uint16_t>, pairs += kLanes<uint32_t>) {
      store(draws + i, (Vec<uint16_t>)key.draws(pairs));
    }
    return [draws, highest_dropped = rule_.threshold - 1, gain = splat(T(rule_.gain))](int64_t i) {
      return widen<T>(load<uint16_t, kLanes<T>>(draws + i)) > highest_dropped ? gain : Vec<T>{};
    };
  }

  // Calls body(factors). Without dropout they are a constant 1, which compiles away.
  template <class Body>
  TX_INLINE auto with_factors(RowKey key, int64_t first, int64_t size, Body body) const {
    if (rule_) return body(draw(key, first, size));
    return body([](int64_t) { return T{1}; });
  }

 private:
  const DropoutRule rule_;
  Buffer<uint16_t> draws_;
};

}  // namespace tx::cpu
