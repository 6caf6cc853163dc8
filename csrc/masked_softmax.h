// softmax(scale * scores + mask) along rows. A row with nothing visible gives zeros.
#pragma once

#include "common/causal.h"
#include "common/device.h"
#include "common/rows.h"

namespace tx {

struct MaskedSoftmaxParams {
  int64_t rows, columns;
  int64_t queries;  // size of the second-to-last axis
  Rows scores;
  Rows mask;  // absent, bool (true keeps) or added to the scores
  Rows weights;
  double scale;
  Causal causal;
};

struct MaskedSoftmaxBackwardParams {
  int64_t rows, columns;
  Rows grad_weights, weights, grad_scores;
  double scale;
};

void masked_softmax_forward(const MaskedSoftmaxParams& params, const Device& device);
void masked_softmax_backward(const MaskedSoftmaxBackwardParams& params, const Device& device);

}  // namespace tx
