// Threads take whole sequences. The forward pass keeps only the best scores, and the way back
// finds the best tag before for the one tag that it needs, which halves the work of each step.
#include "cpu/crf_chain.h"

namespace tx::cpu {
namespace {

// best[j] = max over i of before[i] + from[i][j], for up to `Vectors` vectors from `first` on.
template <class T, int Vectors>
void best_incoming(const Scores<T>& scores, const T* before, int64_t first, T* best) {
  for (; first + Vectors * kLanes<T> <= scores.padded; first += Vectors * kLanes<T>) {
    Vec<T> largest[Vectors];
    std::fill_n(largest, Vectors, splat(-kInfinity<T>));
    for (int64_t i = 0; i < scores.tags; ++i) {
      TX_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        largest[v] = max(load(scores.from[i] + first + v * kLanes<T>) + before[i], largest[v]);
      }
    }
    TX_UNROLL
    for (int v = 0; v < Vectors; ++v) store(best + first + v * kLanes<T>, largest[v]);
  }
  if constexpr (Vectors > 1) best_incoming<T, Vectors / 2>(scores, before, first, best);
}

// The lowest tag at which a + b is largest.
template <class T>
TX_INLINE int64_t best_tag(const Scores<T>& scores, const T* a, const T* b) {
  const T largest = scores.largest_sum(a, b);
  Vec<T> negated = splat(T(-scores.tags));
  scores.for_each_tag_vector([&](int64_t i) {
    const Vec<T> here = -lane_indices<T>() - T(i);
    negated = load(a + i) + load(b + i) == largest ? max(here, negated) : negated;
  });
  const int64_t tag = -max_lanes(negated);
  return tag < scores.tags ? tag : 0;  // all are NaN
}

template <class T>
void decode(const CrfParams& p, int64_t* best) {
  const Scores<T> scores(p);
  const RealSteps real(p);
  run_workers(real.workers, [&](int64_t worker) {
    const std::vector<int64_t> mine = real.share(worker);
    const Buffer<T> history(real[mine[0]].size() * scores.padded), incoming(scores.padded);
    const auto row = [&](int64_t k) { return history + k * scores.padded; };
    for (const int64_t sequence : mine) {
      const auto steps = real[sequence];
      const int64_t count = steps.size();
      for (int64_t k = 0; k < count; ++k) {
        if (k > 0) best_incoming<T, 8>(scores, row(k - 1), 0, incoming);
        scores.emit(k > 0 ? incoming : scores.start, p.emission(sequence, steps[k]), row(k));
      }
      int64_t* const tags = best + sequence * p.steps;
      std::fill_n(tags, p.steps, -1);
      const T* onward = scores.end;
      for (int64_t k = count - 1; k >= 0; --k) {
        tags[steps[k]] = best_tag<T>(scores, row(k), onward);
        onward = scores.into[tags[steps[k]]];
      }
    }
  });
}

}  // namespace
}  // namespace tx::cpu

void tx::crf_decode(const CrfParams& p, int64_t* best, const Device&) {
  with_compute_type(p.emissions.dtype, [&]<class T>(T) { cpu::decode<T>(p, best); });
}
