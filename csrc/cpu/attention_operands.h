// Copies of attention's operands in the layouts that its products read.
#pragma once

#include "cpu/attention_block.h"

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
    T* to = (*this)[row];
    const T* from = read(source, columns_, to);
    for_each_vector<T>(
        columns_, [&](int64_t i, auto extent) { store(to + i, load(from + i, extent) * factor); });
  }

  void clear(int64_t row, int64_t rows) const { std::fill_n((*this)[row], rows * stride_, T{0}); }

  // Fills kPanel<T> rows from `row` on with the keys from `first` on, and zeros for unseen ones.
  void fill_panel(int64_t row, const QueryBlock<T>& block, const Heads& tensor,
                  int64_t first) const {
    for (int i = 0; i < kPanel<T>; ++i) {
      if (block.seen(first + i)) {
        fill(row + i, block.key_row(tensor, first + i));
      } else {
        clear(row + i, 1);
      }
    }
  }

 private:
  int64_t columns_, stride_;
  Buffer<T> data_;
};

// Keys or values as the columns of a matrix, stored in panels.
template <class T>
class TransposedKeys {
 public:
  TransposedKeys(int64_t keys, int64_t dim)
      : depth_(round_up(dim, kLanes<T>)), data_(round_up(keys, kPanel<T>) * depth_) {}

  RightMatrix<T> right(int64_t first) const {
    return RightMatrix<T>::panels(data_ + first * depth_, depth_);
  }

  // Sets the panel of key `first` from kPanel<T> rows of `source`.
  void fill_panel(int64_t first, const Matrix<T>& source, int64_t row) const {
    T* panel = data_ + first * depth_;
    for (int key = 0; key < kPanel<T>; key += kLanes<T>) {
      for (int64_t channel = 0; channel < depth_; channel += kLanes<T>) {
        Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i) square[i] = load(source[row + key + i] + channel);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i)
          store(panel + (channel + i) * kPanel<T> + key, square[i]);
      }
    }
  }

 private:
  int64_t depth_;
  Buffer<T> data_;
};

// result = rows keys^T, on a tile.
template <class T>
void multiply_by_columns(const QueryBlock<T>& block, const KeyTile& tile, const Matrix<T>& rows,
                         const TransposedKeys<T>& keys, const Matrix<T>& result) {
  block.for_each_band(tile, [&](const Band& band) {
    gemm(band.rows, band.keys, rows.columns(), rows.left(band.row),
         keys.right(tile.begin + band.key), result.assigned(band.row, band.key));
  });
}

// sums += weights keys, on a tile.
template <class T>
void add_weighted_keys(const QueryBlock<T>& block, const KeyTile& tile, const Matrix<T>& weights,
                       const Matrix<T>& keys, const Matrix<T>& sums) {
  block.for_each_band(tile, [&](const Band& band) {
    gemm(band.rows, keys.columns(), band.keys, weights.left(band.row, band.key),
         keys.right(tile.begin + band.key), sums.added_to(band.row));
  });
}

// sums += weights^T rows, on a tile.
template <class T>
void add_weighted_rows(const QueryBlock<T>& block, const KeyTile& tile, const Matrix<T>& weights,
                       const Matrix<T>& rows, const Matrix<T>& sums) {
  block.for_each_band(tile, [&](const Band& band) {
    gemm(band.keys, rows.columns(), band.rows, weights.transposed(band.row, band.key),
         rows.right(band.row), sums.added_to(tile.begin + band.key));
  });
}

// Scores a few queries against unpacked keys, with vectors along the head dim. key_at(i) gives a
// row, up to a whole vector of keys.
template <class T, class KeyAt>
TX_INLINE void score_rows(const Matrix<T>& queries, int64_t rows, int64_t dim, int64_t size,
                          const Matrix<T>& scores, KeyAt key_at) {
  for (int64_t first = 0; first < size; first += kLanes<T>) {
    const T* keys[kLanes<T>];
    for (int k = 0; k < kLanes<T>; ++k) keys[k] = key_at(first + k);
    for (int64_t row = 0; row < rows; ++row) {
      Vec<T> products[kLanes<T>] = {};
      for_each_vector<T>(dim, [&](int64_t i, auto extent) {
        const Vec<T> query = load(queries[row] + i);
#pragma GCC unroll 16
        for (int k = 0; k < kLanes<T>; ++k) products[k] += query * load(keys[k] + i, extent);
      });
      store(scores[row] + first, sum_each(products));
    }
  }
}

}  // namespace tx::cpu
