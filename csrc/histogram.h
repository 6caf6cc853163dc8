// Counts the values of each slice into bins, or sums their weights.
#pragma once

#include "common/bins.h"
#include "common/device.h"
#include "common/rows.h"
#include "common/walk.h"

namespace tx {

// In backward, `hist` is read and `weights` is written: they are the gradients of both.
struct HistogramParams {
  Row input, weights;  // the walk's left and right, with the steps of its inner axis
  Row hist;            // (slices, columns), contiguous; int64 if there are no weights
  int64_t slices;
  int columns;  // the bins, or all the slots
  Bins bins;
  Walk walk;  // its inner axis is summed, and has size 0 for an empty input
};

void histogram_forward(const HistogramParams& params, const Device& device);
void histogram_backward(const HistogramParams& params, const Device& device);

}  // namespace tx
