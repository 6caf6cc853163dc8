// The elements of two broadcast operands and a result, in an order that suits their memory.
#pragma once

#include "common/base.h"

namespace tx {

// A stride or an offset for each tensor, in elements.
struct Offsets {
  int64_t left, right, result;

  TX_SHARED Offsets plus(const Offsets& strides, int64_t steps = 1) const {
    return {left + strides.left * steps, right + strides.right * steps,
            result + strides.result * steps};
  }
  bool operator==(const Offsets&) const = default;
};

struct Axis {
  int64_t size;
  Offsets strides;

  TX_SHARED bool summed() const { return strides.result == 0; }
};

// Innermost first.
struct Axes {
  int count;
  int64_t size;  // of all together
  Axis axes[kMaxAxes];

  TX_SHARED Offsets operator[](uint64_t index) const {
    Offsets offsets{};
    if (count == 0) return offsets;
    for (int i = 0; i + 1 < count; ++i) {
      const uint64_t outer = index / axes[i].size;
      offsets = offsets.plus(axes[i].strides, index - outer * axes[i].size);
      index = outer;
    }
    return offsets.plus(axes[count - 1].strides, index);
  }
};

// Kernels vectorise along `inner`. Of the other axes, the result has the kept ones.
struct Walk {
  Axis inner;
  Axes kept, summed;

  bool sums() const { return inner.summed() || summed.count > 0; }
  int64_t size() const { return inner.size * kept.size * summed.size; }
};

}  // namespace tx
