// The steps of a masked softmax that attention and masked_softmax share.
#pragma once

#include "cpu/exp.h"

namespace tx::cpu {

// A bias of -infinity replaces the score rather than adding to it, so a hidden NaN stays hidden.
template <class V>
TX_INLINE V add_bias(V scores, V bias) {
  return bias == -kInfinity<Scalar<V>> ? bias : scores + bias;
}

// What to subtract from a row's scores. When all are hidden, 0 keeps the weights 0 and not NaN.
template <class T>
TX_INLINE T softmax_shift(T largest) {
  return largest == -kInfinity<T> ? 0 : largest;
}

template <class T>
TX_INLINE T inverse_or_zero(T sum) {
  return sum == 0 ? 0 : 1 / sum;
}

}  // namespace tx::cpu
