// For kernels that reduce along rows. They take a few rows through each pass together, so that one
// transposing reduction, one division and one square root serve them all, and the latency of a
// short row hides behind its neighbours.
#pragma once

#include "cpu/elements.h"
#include "cpu/gemm.h"
#include "cpu/rows.h"

namespace tx::cpu {

// A power of two, with which a pass stays in the first-level cache.
template <class T>
int group_size(int64_t columns) {
  return std::bit_floor(unsigned(clamp(8192 / sizeof(T) / columns, 1, kLanes<T>)));
}

// Calls body(first row, how many).
template <class Body>
TX_INLINE void for_each_group(int64_t begin, int64_t end, int size, Body body) {
  for (; begin < end; begin += size) body(begin, int(std::min<int64_t>(size, end - begin)));
}

// One row after another, with divisions only where an axis wraps around.
class RowCursor {
 public:
  RowCursor(const Rows& rows, int64_t first)
      : rows_(rows), pitch_(rows.strides[0] * size_of(rows.dtype)), index_(first) {}

  // How many of the next rows are evenly spaced.
  TX_INLINE int64_t run() {
    if (left_ == 0) [[unlikely]] {
      data_ = rows_[index_].data;
      left_ = rows_.axes > 1 ? rows_.sizes[0] - index_ % rows_.sizes[0] : INT64_MAX;
    }
    return left_;
  }

  // The first of the next `count` rows, which must be within a run.
  TX_INLINE Row next(int64_t count = 1) {
    left_ = run() - count, index_ += count;
    return {std::exchange(data_, data_ + count * pitch_), rows_.step, rows_.dtype};
  }

  // Gives prefetch(column) for the row this far after the next. Passes that work in cache call it,
  // or memory would idle during them.
  TX_INLINE auto prefetcher(int64_t rows_on) const {
    // An absent operand gets an address that costs no page walk.
    const uintptr_t row = data_ ? uintptr_t(data_) + rows_on * pitch_ : uintptr_t(this);
    return [row, bytes = data_ ? size_of(rows_.dtype) : 0](int64_t i)
               TX_INLINE_LAMBDA { __builtin_prefetch(reinterpret_cast<char*>(row + i * bytes)); };
  }

 private:
  const Rows& rows_;
  const int64_t pitch_;
  int64_t index_, left_ = 0;
  char* data_ = nullptr;
};

// Gives each row as dense T: in place, or converted. The last `group` rows stay valid.
template <class T>
class RowReader {
 public:
  RowReader(const Rows& rows, int64_t begin, int64_t end, int64_t columns, int group)
      : cursor_(rows, begin),
        dense_(!rows || is_dense<T>(rows[0])),
        transposes_(!dense_ && rows.step > 1 && rows.strides[0] == 1 && rows.sizes[0] >= 4 &&
                    is_computed_as<T>(rows.dtype)),
        slots_(transposes_ ? kLanes<T> : group),
        columns_(columns),
        stride_(padded_stride<T>(columns)),
        unread_(end - begin),
        buffer_(dense_ ? 0 : std::min<int64_t>(slots_, unread_) * stride_) {}

  // Only the first `size` elements need be right.
  TX_INLINE const T* next(int64_t size) {
    if (dense_) return reinterpret_cast<const T*>(cursor_.next().data);
    if (transposes_) {
      slot_ = (slot_ + 1) & (slots_ - 1);
      if (slot_ == 0) transpose_rows();
    } else if (const Row row = cursor_.next(); row.data != last_row_ || size > last_size_) {
      last_row_ = row.data, last_size_ = size;  // a broadcast row is converted once
      slot_ = (slot_ + 1) & (slots_ - 1);
      read_padded(row, size, buffer_ + slot_ * stride_);
    }
    return buffer_ + slot_ * stride_;
  }

  TX_INLINE auto prefetcher(int64_t rows_on) const { return cursor_.prefetcher(rows_on); }

 private:
  // Where neighbours in memory belong to neighbouring rows, squares are loaded and transposed.
  void transpose_rows() {
    for (int64_t slot = 0, count; slot < slots_ && unread_; slot += count, unread_ -= count) {
      count = std::min({cursor_.run(), slots_ - slot, unread_});
      const Row corner = cursor_.next(count);
      with_constant_type<T>(corner.dtype, [&](auto dtype) {
        for (int64_t first = 0; first < columns_; first += kLanes<T>) {
          Vec<T> square[kLanes<T>];
          TX_UNROLL
          for (int i = 0; i < kLanes<T>; ++i) {
            const Row column{corner.from(std::min(first + i, columns_ - 1)).data, 1, dtype};
            square[i] = count == kLanes<T> ? load_as<T>(column, 0, Whole{})
                                           : load_as<T>(column, 0, Part{count});
          }
          transpose(square);
          TX_UNROLL
          for (int i = 0; i < kLanes<T>; ++i) {
            if (i < count) store(buffer_ + (slot + i) * stride_ + first, square[i]);
          }
        }
      });
    }
  }

  RowCursor cursor_;
  const bool dense_, transposes_;
  const int64_t slots_, columns_, stride_;
  int64_t unread_, slot_ = -1, last_size_ = 0;
  const char* last_row_ = nullptr;
  const Buffer<T> buffer_;
};

}  // namespace tx::cpu
