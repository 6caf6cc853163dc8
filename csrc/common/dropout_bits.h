// Dropout as a pure function of (seed, row, column), so that backward and every device see the same
// mask. torchx_ops/ops/dropout_bits.py is the same function in PyTorch.
#pragma once

#include "common/base.h"

namespace tx {

// SplitMix64's finaliser.
TX_SHARED uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

struct RowKey {
  uint32_t offset, whitening;

  // Two 16-bit draws: the low half for column 2 * pair, the high half for the next one. U is
  // uint32_t or a vector of them. Whitening keeps rows with close offsets from being shifted
  // copies.
  template <class U>
  TX_SHARED U draws(U pair) const {
    U x = pair + offset;
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15) ^ whitening) * 0x846CA68Bu;
    return x ^ (x >> 16);
  }
};

struct DropoutRule {
  const int64_t* seed;  // on the kernel's device; null when nothing is dropped
  int32_t threshold;    // a draw below this drops its element
  double gain;          // what kept elements are multiplied by

  TX_SHARED explicit operator bool() const { return seed != nullptr; }

  // `half` is the column's place in its pair.
  TX_SHARED bool keeps(uint32_t draws, int half) const {
    return int32_t(half ? draws >> 16 : draws & 0xFFFF) >= threshold;
  }

  TX_SHARED RowKey key(uint64_t row) const {
    const uint64_t bits = mix64(mix64(*seed) + row * 0x9E3779B97F4A7C15ull);
    return {uint32_t(bits), uint32_t(bits >> 32)};
  }
};

}  // namespace tx
