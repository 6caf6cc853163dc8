#pragma once

#include "common/rows.h"

namespace tx {

// A matrix of any type and strides.
struct Strided {
  char* data;  // null for an absent operand
  Dtype dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;

  TX_SHARED Row operator[](int64_t row) const {
    return Row{data, column_stride, dtype}.at(row * row_stride);
  }
  TX_SHARED Strided transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }

  // At most this many rows or columns, from `first` on.
  TX_SHARED Strided some_rows(int64_t first, int64_t count) const {
    return {(*this)[first].data, dtype,        clamp(rows - first, 0, count), columns,
            row_stride,          column_stride};
  }
  TX_SHARED Strided some_columns(int64_t first, int64_t count) const {
    return transposed().some_rows(first, count).transposed();
  }
};

}  // namespace tx
