// Reduces the real rows of each sequence to one row. An empty sequence gives zeros.
#pragma once

#include <cmath>

#include "common/device.h"
#include "common/sequences.h"
#include "common/strided.h"

namespace tx {

enum class Pooling : int { Max, Sum, Mean, SquareRoot, First, Last };

// The positions of a sequence that bear on its result.
struct PooledRange {
  int64_t begin, end;
};

struct SequencePoolParams {
  // Sums run over this many terms and are then added up, or long ones would stall in float32.
  static constexpr int64_t kBlockTerms = 512;

  Pooling mode;
  Sequences sequences;
  Strided tokens;        // (positions, columns): the input, or in backward its dense gradient
  int64_t batch_stride;  // 0 if packed
  Strided pooled;        // (batch, columns): the dense output, or in backward its gradient
  int32_t* winners;      // (batch, columns), for Max: where the first maximum is, or else -1

  // A sequence's rows, and then its padding.
  TX_SHARED Strided slots(int64_t sequence, const Span& span) const {
    Strided rows = tokens.some_rows(span.start, span.slots);
    rows.data += sequence * batch_stride * size_of(rows.dtype);
    return rows;
  }

  TX_SHARED PooledRange range(int64_t length) const {
    if (mode == Pooling::First) return {0, length > 0};
    return {mode == Pooling::Last && length > 0 ? length - 1 : 0, length};
  }

  template <class T>
  TX_SHARED T divisor(int64_t length) const {
    if (length > 0 && mode == Pooling::Mean) return length;
    return length > 0 && mode == Pooling::SquareRoot ? std::sqrt(T(length)) : 1;
  }
};

void sequence_pool_forward(const SequencePoolParams& params, const Device& device);
void sequence_pool_backward(const SequencePoolParams& params, const Device& device);

}  // namespace tx
