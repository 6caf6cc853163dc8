// A linear-chain conditional random field over the steps that a mask keeps.
//
// Scores stay in the log domain, shifted at each step so that the largest is 0. The log-sum over
// the tags before is a product of exponentials, which needs C exponentials and not C². Where that
// sum is small enough for underflow to matter, it is redone term by term.
#pragma once

#include "common/device.h"
#include "common/softmax.h"
#include "common/strided.h"

namespace tx {

// What underflows is below 2^-126, so a sum above this has lost nothing that float32 could show.
constexpr double kSmallestSafeSum = 0x1p-70;

// Pointers to void hold the compute type, and are contiguous.
struct CrfParams {
  static constexpr int64_t kMaxTags = 3000;  // what a GPU's shared memory holds in float64

  int64_t batch, steps, tags;
  Strided emissions;  // (steps, tags) of the first sequence, or in backward their dense gradient
  int64_t batch_stride;
  const void* transitions;  // (from, to)
  const void *start, *end;  // (tags,) or null
  const bool* mask;         // (batch, steps) or null
  const int64_t* path;      // (batch, steps), or null for a path whose score is 0
  void* alphas;             // (batch, steps, tags): the shifted forward scores; 0 where masked
  void* likelihoods;        // (batch,), or in backward their gradient

  TX_SHARED bool is_real(int64_t sequence, int64_t step) const {
    return !mask || reinterpret_cast<const uint8_t*>(mask)[sequence * steps + step];
  }
  TX_SHARED Row emission(int64_t sequence, int64_t step) const {
    return emissions[step].at(sequence * batch_stride);
  }
  // In bounds whatever the path holds, or -1 without one.
  TX_SHARED int tag(int64_t sequence, int64_t step) const {
    return path ? clamp(path[sequence * steps + step], 0, tags - 1) : -1;
  }
  TX_SHARED bool has_valid_tag(int64_t sequence, int64_t step) const {
    return !path || !is_real(sequence, step) ||
           path[sequence * steps + step] == tag(sequence, step);
  }
};

struct CrfGradients {
  void *transitions, *start, *end;
};

template <class T>
TX_SHARED T score_or_zero(const void* scores, int64_t tag) {
  return scores ? static_cast<const T*>(scores)[tag] : 0;
}

// An impossible path has likelihood 0, and not NaN, even where no path is possible.
TX_SHARED double log_likelihood(double path_score, double log_partition) {
  return path_score - softmax_shift(log_partition);
}

void crf_forward(const CrfParams& params, const Device& device);
void crf_backward(const CrfParams& params, const CrfGradients& grads, const Device& device);
// Writes (batch, steps) tags, and -1 where masked. Ties go to the lowest tag, from the end back.
void crf_decode(const CrfParams& params, int64_t* best, const Device& device);

}  // namespace tx
