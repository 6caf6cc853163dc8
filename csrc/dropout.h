// Elementwise dropout. Its own backward, since the mask is a function of the seed.
#pragma once

#include "common/device.h"
#include "common/dropout_bits.h"

namespace tx {

struct DropoutParams {
  // Elements take their dropout bits as if they lay in rows of this length, whatever the shape.
  static constexpr int64_t kRowLength = 1024;

  int64_t size;
  Dtype dtype;
  char* input;   // contiguous
  char* output;  // contiguous
  DropoutRule dropout;
};

void dropout_forward(const DropoutParams& params, const Device& device);

}  // namespace tx
