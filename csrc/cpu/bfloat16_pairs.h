// Operands for gemm_of_pairs: each float holds the bits of two bfloat16 numbers that are neighbours
// along the depth. An odd depth ends in a 0.
#pragma once

#include "common/strided.h"
#include "cpu/rows.h"

namespace tx::cpu {

// Calls use(i, load) for each vector of pairs, where load(row) gives it from a contiguous row.
template <class Use>
TX_INLINE void for_each_pair_vector(int64_t depth, Use use) {
  for_each_vector<uint16_t>(depth, [&](int64_t k, auto extent) TX_INLINE_LAMBDA {
    use(k / 2, [=](const Row& row) TX_INLINE_LAMBDA {
      return (Floats)load(reinterpret_cast<const uint16_t*>(row.data) + k, extent);
    });
  });
}

// Row i of the result pairs rows 2i and 2i + 1.
inline void pair_rows(const Strided& source, float* to, int64_t stride) {
  for (int64_t k = 0; k < source.rows; k += 2, to += stride) {
    const bool has_second = k + 1 < source.rows;
    const Row first = source[k], second = source[k + has_second];
    for_each_vector<float>(source.columns, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      const auto bits = [&](const Row& row) TX_INLINE_LAMBDA {
        return (FloatBits)widen<float>(load_stored<uint16_t, kLanes<float>>(row, i, extent));
      };
      store(to + i, (Floats)(bits(first) | (has_second ? bits(second) << 16 : FloatBits{})));
    });
  }
}

inline void round_to_pairs(const float* from, int64_t depth, float* to) {
  for_each_vector<float>(depth, [&](int64_t k, auto extent) TX_INLINE_LAMBDA {
    const HalfBits rounded = BFloat16::encode(load(from + k, extent));
    std::memcpy(to + k / 2, &rounded, sizeof rounded);
  });
}

}  // namespace tx::cpu
