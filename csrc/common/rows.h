// Strided tensors seen as rows along their last axis. Strides count elements; a broadcast is 0.
#pragma once

#include "common/base.h"

namespace tx {

struct Row {
  char* data;
  int64_t step;
  Dtype dtype;

  // The row that starts this many elements on in memory, or at this column.
  TX_SHARED Row at(int64_t offset) const { return {data + offset * size_of(dtype), step, dtype}; }
  TX_SHARED Row from(int64_t column) const { return at(column * step); }
};

// A tensor of any rank. Leading axes that memory allows are merged, innermost first.
struct Rows {
  char* data;  // null for an absent operand
  Dtype dtype;
  int axes;
  int64_t step;
  int64_t sizes[kMaxAxes];
  int64_t strides[kMaxAxes];

  TX_SHARED explicit operator bool() const { return data != nullptr; }

  TX_SHARED Row operator[](int64_t row) const {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < axes; ++axis) {
      offset += row % sizes[axis] * strides[axis];
      row /= sizes[axis];
    }
    return {data + (offset + row * strides[axis]) * size_of(dtype), step, dtype};
  }
};

}  // namespace tx
