// One direction of one recurrent layer, over ragged sequences. Backward is the same scan with
// another cell: it starts from the gradients of the final states, and runs the other way.
#pragma once

#include "common/device.h"
#include "common/sequences.h"
#include "common/strided.h"

namespace tx {

enum class Cell : int { Lstm, Gru, GruResetBefore, RnnTanh, RnnRelu };

// A step has one or two stages. Each multiplies what the stage before passed on by a matrix, and
// then works on each unit alone.
struct Stage {
  Strided weights;  // (gates * units, depth)
  int64_t units;
};

// The tokens of one sequence, in the order of the scan.
struct Track {
  int64_t first, stride, length;

  TX_SHARED int64_t token(int64_t step) const { return first + step * stride; }
};

struct ScanParams {
  Cell cell;
  Dtype dtype;
  bool backward;
  bool time_major, last_first;
  Sequences sequences;
  int64_t hidden, outputs;  // the widths of c and of h, which a projection makes differ
  int stages;
  Stage stage[2];
  Strided initial[2], final[2];               // h and c, or their gradients; any may be absent
  char *input_bias, *hidden_bias, *peephole;  // contiguous, or null

  // Each has a row for each token, and all but a gradient of the output have contiguous rows.
  Strided output;
  Strided
      gates;  // the input's products; if `extras` is there, forward leaves the activations in it
  Strided extras;  // the h before each step, then what else the cell's backward needs
  Strided grads;   // of the gates before their activations, then what else the weights' need

  // Backward sums blocks of `hidden` gradients over all tokens. A block goes to up to two places.
  static constexpr int kMaxTotals = 7;
  int totals;
  char* total_targets[kMaxTotals][2];

  TX_SHARED Track track(int64_t row) const {
    const Span span = sequences[row];
    const int64_t stride = time_major ? sequences.batch : 1;
    const int64_t first = sequences.offsets ? span.start
                          : time_major      ? row
                                            : row * sequences.positions;
    if (!last_first) return {first, stride, span.length};
    return {first + (span.length - 1) * stride, -stride, span.length};
  }

  // The widest vector that a stage multiplies.
  int64_t depth() const {
    return stage[0].weights.columns > stage[1].weights.columns ? stage[0].weights.columns
                                                               : stage[1].weights.columns;
  }
};

void scan(const ScanParams& params, const Device& device);

}  // namespace tx
