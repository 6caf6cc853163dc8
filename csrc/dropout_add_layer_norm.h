// sum = dropout(x) + residual; output = layer_norm(sum) * weight + bias, along rows.
#pragma once

#include "common/device.h"
#include "common/dropout_bits.h"
#include "common/rows.h"

namespace tx {

struct NormParams {
  int64_t rows, columns;
  Rows x, residual;
  Rows weight, bias;  // one row each, or absent
  Rows output;
  Rows sum;  // absent when nobody needs it
  double eps;
  DropoutRule dropout;
};

// The mean and variance are recomputed from the sum, which backward has to read anyway.
struct NormBackwardParams {
  int64_t rows, columns;
  Rows grad_output;
  Rows grad_sum;  // may be absent
  Rows sum;
  Rows weight;  // may be absent
  Rows grad_x;  // absent when it would equal grad_residual
  Rows grad_residual, grad_weight, grad_bias;
  double eps;
  DropoutRule dropout;
};

void dropout_add_layer_norm_forward(const NormParams& params, const Device& device);
void dropout_add_layer_norm_backward(const NormBackwardParams& params, const Device& device);

}  // namespace tx
