// Scratch matrices, and what products need beside gemm.
#pragma once

#include "cpu/gemm.h"
#include "cpu/rows.h"

namespace tx::cpu {

// Scratch rows in the compute type, zero-padded to whole vectors.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : columns_(columns), stride_(padded_stride<T>(columns)), data_(rows * stride_) {}

  int64_t columns() const { return columns_; }
  T* operator[](int64_t row) const { return data_ + row * stride_; }

  // Operands of gemm, from the given corner on.
  LeftMatrix<T> left(int64_t row, int64_t column = 0) const {
    return LeftMatrix<T>::of((*this)[row] + column, stride_);
  }
  LeftMatrix<T> transposed(int64_t row, int64_t column) const {
    return LeftMatrix<T>::transposed((*this)[row] + column, stride_);
  }
  RightMatrix<T> right(int64_t row) const { return RightMatrix<T>::of((*this)[row], stride_); }
  ResultMatrix<T> assigned(int64_t row, int64_t column) const {
    return {(*this)[row] + column, stride_, Update::Assign};
  }
  ResultMatrix<T> added_to(int64_t row) const { return {(*this)[row], stride_, Update::Add}; }

  TX_INLINE void fill(int64_t row, const Row& source, T factor = 1) const {
    read_padded(source, columns_, (*this)[row], factor);
  }

  void clear(int64_t row, int64_t rows) const { std::fill_n((*this)[row], rows * stride_, T{0}); }

 private:
  int64_t columns_, stride_;
  Buffer<T> data_;
};

// Writes the vectors row_at(0), row_at(1), ... as the columns of a square.
template <class T, class RowAt>
TX_INLINE void store_transposed(T* corner, int64_t stride, RowAt row_at) {
  Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) square[i] = row_at(i);
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) store(corner + i * stride, square[i]);
}

// gemm for a few rows, with vectors along the depth and so no packing. The rows of a are
// contiguous, and so is column_at(i), which is asked for columns up to a whole vector of them.
template <class T, class ColumnAt>
TX_INLINE void dot_rows(int64_t rows, int64_t columns, int64_t depth, LeftMatrix<T> a,
                        ResultMatrix<T> c, ColumnAt column_at) {
  for (int64_t first = 0; first < columns; first += kLanes<T>) {
    const T* right[kLanes<T>];
    for (int k = 0; k < kLanes<T>; ++k) right[k] = column_at(first + k);
    for (int64_t row = 0; row < rows; ++row) {
      Vec<T> products[kLanes<T>] = {};
      for_each_vector<T>(depth, [&](int64_t i, auto extent) {
        const Vec<T> left = load(a.data + row * a.row_stride + i, extent);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes<T>; ++k) products[k] += left * load(right[k] + i, extent);
      });
      T* const result = c.data + row * c.row_stride + first;
      const Vec<T> sums = reduce_each(products, kAdd);
      store(result, c.update == Update::Add ? load(result) + sums : sums);
    }
  }
}

}  // namespace tx::cpu
