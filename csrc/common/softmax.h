// The steps of a masked softmax that attention and masked_softmax share. V is a float or a vector.
#pragma once

#include <limits>

#include "common/base.h"

namespace tx {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// A hiding bias replaces the score rather than adding to it, so a hidden NaN stays hidden.
template <class V>
TX_SHARED V add_bias(V scores, V bias) {
  return bias == kHidden ? bias : scores + bias;
}

// What to subtract from a row's scores. When all are hidden, 0 keeps the weights 0 and not NaN.
template <class V>
TX_SHARED V softmax_shift(V largest) {
  return largest == kHidden ? V{} : largest;
}

template <class V>
TX_SHARED V inverse_or_zero(V sum) {
  return sum == 0 ? V{} : 1 / sum;
}

// A product that is 0 wherever the weight is. A loss such as the entropy has an infinite slope at a
// weight of 0, which must not spread.
template <class V>
TX_SHARED V weighted(V weight, V value) {
  return weight == 0 ? weight : weight * value;
}

}  // namespace tx
