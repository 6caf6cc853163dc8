// Up to kPanel<T> columns of a product's right side, packed for gemm or read where they lie.
#pragma once

#include "common/strided.h"
#include "cpu/bfloat16_pairs.h"
#include "cpu/matrix.h"

namespace tx::cpu {

template <class T>
class Panel {
 public:
  static int64_t room_for(int64_t depth, Dtype dtype) {
    return round_up(multiplies_pairs(dtype) ? ceil_div(depth, 2) : depth, kLanes<T>) * kPanel<T>;
  }

  Panel() = default;

  // Packs `b` into `room`, unless it meets too few rows in all to repay that.
  Panel(const Strided& b, int64_t rows, T* room) : depth_(b.rows), columns_(b.columns) {
    const T* const in_place = reinterpret_cast<const T*>(b.data);
    if constexpr (std::is_same_v<T, float>) {
      if (multiplies_pairs(b.dtype)) {
        data_ = room, depth_ = ceil_div(depth_, 2), product_ = gemm_of_pairs;
        b.row_stride == 1 ? pack_paired_columns(b.transposed(), room)
                          : pair_rows(b, room, kPanel<T>);
        return;
      }
    }
    if (is_dense<T>(b[0]) && columns_ % kLanes<T> == 0 && rows <= 2 * kTileRows) {
      data_ = in_place, stride_ = b.row_stride;
    } else if (is_dense<T>(b.transposed()[0]) && rows <= 4) {
      data_ = in_place, stride_ = b.column_stride, by_dots_ = true;
    } else {
      data_ = room;
      b.row_stride == 1 ? pack_columns(b.transposed(), room) : pack_rows(b, room);
    }
  }

  // c = or += a b. Rows of c need room for whole vectors, and up to 4 rows of a must be contiguous.
  // Where b's type is multiplied in pairs, a must hold pairs too.
  void multiply(int64_t rows, LeftMatrix<T> a, ResultMatrix<T> c) const {
    if (by_dots_) {
      return dot_rows(rows, columns_, depth_, a, c, [&](int64_t column) {
        return data_ + std::min(column, columns_ - 1) * stride_;
      });
    }
    // This much of the panel stays in the first-level cache while the rows pass it.
    const int64_t stretch = rows > kTileRows ? 32768 / sizeof(T) / kPanel<T> : depth_;
    for (int64_t first = 0; first < depth_; first += stretch, c.update = Update::Add) {
      const LeftMatrix<T> left{a.data + first * a.column_stride, a.row_stride, a.column_stride};
      product_(rows, columns_, std::min(stretch, depth_ - first), left,
               RightMatrix<T>::of(data_ + first * stride_, stride_), c);
    }
  }

 private:
  static void pack_rows(const Strided& b, T* room) {
    for (int64_t k = 0; k < b.rows; ++k, room += kPanel<T>) {
      const Row row = b[k];
      for_each_vector<T>(b.columns, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
        store(room + i, load_as<T>(row, i, extent));
      });
    }
  }

  // Calls body(first, rows) on each vector's worth of rows. The last row fills up the last of them.
  template <class Body>
  static TX_INLINE void for_each_band(const Strided& columns, Body body) {
    for (int64_t first = 0; first < columns.rows; first += kLanes<T>) {
      Row rows[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) rows[i] = columns[std::min(first + i, columns.rows - 1)];
      body(first, rows);
    }
  }

  static void pack_columns(const Strided& columns, T* room) {
    for_each_band(columns, [&](int64_t first, const Row* rows) TX_INLINE_LAMBDA {
      for_each_vector<T>(columns.columns, [&](int64_t k, auto extent) {
        store_transposed(room + k * kPanel<T> + first, kPanel<T>,
                         [&](int i) TX_INLINE_LAMBDA { return load_as<T>(rows[i], k, extent); });
      });
    });
  }

  static void pack_paired_columns(const Strided& columns, float* room) {
    for_each_band(columns, [&](int64_t first, const Row* rows) TX_INLINE_LAMBDA {
      for_each_pair_vector(columns.columns, [&](int64_t k, auto load_pairs) {
        store_transposed(room + k * kPanel<T> + first, kPanel<T>,
                         [&](int i) TX_INLINE_LAMBDA { return load_pairs(rows[i]); });
      });
    });
  }

  const T* data_ = nullptr;
  int64_t depth_ = 0, columns_ = 0, stride_ = kPanel<T>;
  bool by_dots_ = false;
  decltype(&gemm<T>) product_ = gemm<T>;
};

}  // namespace tx::cpu
