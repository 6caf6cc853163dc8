// Steps through a Walk, and shares it among threads.
#pragma once

#include "common/walk.h"
#include "cpu/rows.h"

namespace tx::cpu {

// The rows of an inner axis, each cut into chunks of at most `chunk_size`.
class Chunks {
 public:
  Chunks(const Axes& rows, const Axis& inner, int64_t chunk_size)
      : rows_(rows),
        inner_(inner),
        chunk_size_(chunk_size),
        per_row_(std::max<int64_t>(ceil_div(inner.size, chunk_size), 1)) {}

  int64_t count() const { return rows_.size * per_row_; }

  // Calls body(offsets, size, whether it ends its row) on the chunks from `begin` to `end`.
  template <class Body>
  TX_INLINE void for_each(int64_t begin, int64_t end, Body body) const {
    const Axis inner = inner_, next = rows_.count ? rows_.axes[0] : Axis{1};
    int64_t row = 0, column = 0, rows_left = next.size;
    if (begin > 0) row = begin / per_row_, column = begin % per_row_ * chunk_size_, rows_left = 0;
    Offsets start{};
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      // Divisions are needed only where the next axis wraps around.
      if (rows_left == 0) start = rows_[row], rows_left = next.size - row % next.size;
      const int64_t size = std::min(chunk_size_, inner.size - column);
      const bool last = column + size == inner.size;
      body(start.plus(inner.strides, column), size, last);
      column = last ? 0 : column + size;
      if (last) ++row, --rows_left, start = start.plus(next.strides);
    }
  }

 private:
  const Axes& rows_;
  const Axis inner_;
  const int64_t chunk_size_, per_row_;
};

// Into how many parts to split each of these sums, so that the workers get even shares.
inline int64_t splits_for(int64_t sums, int64_t workers) {
  return sums % workers == 0 ? 1 : std::min(workers, ceil_div(4 * workers, sums));
}

}  // namespace tx::cpu
