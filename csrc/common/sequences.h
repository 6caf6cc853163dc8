// Ragged sequences: padded with lengths, or packed end to end with offsets.
#pragma once

#include "common/base.h"

namespace tx {

// One sequence. Positions [start, start + length) are real, and the padding that follows them, up
// to start + slots, is never read and is written as 0.
struct Span {
  int64_t start, length, slots;
};

struct Sequences {
  // Positions index dropout bits, and rows of a tile, with 32 bits.
  static constexpr int64_t kMaxLength = INT32_MAX;

  const int64_t* lengths;  // (batch,) or null
  const int64_t* offsets;  // (batch + 1,) or null
  int64_t batch;
  int64_t positions;   // size of the position axis
  int64_t max_length;  // no sequence is longer

  // Stays in bounds whatever lengths and offsets hold.
  TX_SHARED Span operator[](int64_t index) const {
    if (!offsets) return {0, lengths ? clamp(lengths[index], 0, positions) : positions, positions};
    const int64_t start = clamp(offsets[index], 0, positions);
    const int64_t stored = clamp(offsets[index + 1], start, positions) - start;
    return {start, clamp(stored, 0, max_length), index + 1 == batch ? positions - start : stored};
  }

  TX_SHARED bool is_valid(int64_t index) const {
    const Span span = (*this)[index];
    if (!offsets) return !lengths || span.length == lengths[index];
    return offsets[0] == 0 && span.start == offsets[index] &&
           span.start + span.length == offsets[index + 1];
  }
};

}  // namespace tx
