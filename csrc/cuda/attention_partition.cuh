// Deals the rows of ragged sequences out to thread blocks, with the lengths still on the device.
#pragma once

#include "attention.h"
#include "cuda/warp.cuh"

namespace tx::cuda {

// Cuts every sequence, with its padding, into parts of `size` rows. A position has `group` rows.
struct Partition {
  Sequences sequences;
  int64_t group, size;

  struct Part {
    int64_t batch, first_row;
  };

  // Packed sequences get at most one spare part each, however uneven they are.
  TX_SHARED int64_t parts() const {
    const int64_t rows = sequences.positions * group;
    return sequences.offsets ? rows / size + sequences.batch
                             : ceil_div(rows, size) * sequences.batch;
  }

  // The whole warp must call it, with one index.
  TX_DEVICE Part operator[](int64_t index) const {
    if (!sequences.offsets) {
      const int64_t each = ceil_div(sequences.positions * group, size);
      return {index / each, index % each * size};
    }
    int64_t low = 0, high = sequences.batch;  // a search that looks at 32 places at once
    while (high - low > 1) {
      const int64_t step = ceil_div(high - low, kWarpSize), probe = low + lane_index() * step;
      const int passed =
          __popc(__ballot_sync(kAllLanes, probe < high && first_part(probe) <= index));
      low += clamp(passed - 1, 0, (high - low - 1) / step) * step;
      high = clamp(low + step, 0, high);
    }
    return {low, clamp(index - first_part(low), 0, index) * size};
  }

 private:
  TX_DEVICE int64_t first_part(int64_t batch) const {
    return clamp(sequences.offsets[batch], 0, sequences.positions) * group / size + batch;
  }
};

// Where scratch of one entry a position has the first of a sequence, and how many entries it has.
TX_SHARED int64_t first_token(const Sequences& sequences, int64_t batch, int64_t start) {
  return sequences.offsets ? start : batch * sequences.positions;
}

TX_SHARED int64_t token_count(const Sequences& sequences) {
  return (sequences.offsets ? 1 : sequences.batch) * sequences.positions;
}

// For the first block of a forward kernel. The others stay in bounds meanwhile.
TX_DEVICE void assert_valid_sequences(const AttentionParams& p) {
  if (blockIdx.x != 0) return;
  bool valid = true;
  for (int64_t batch = threadIdx.x; batch < p.batch; batch += blockDim.x) {
    valid &= p.queries.is_valid(batch) && p.keys.is_valid(batch);
  }
  TX_DEVICE_ASSERT(valid, "attention: lengths or offsets do not fit the tensors");
}

}  // namespace tx::cuda
