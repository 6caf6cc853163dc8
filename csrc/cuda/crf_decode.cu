// Each thread finds the best way into its tags and notes it. One thread then follows the notes.
#include "cuda/crf_chain.cuh"

namespace tx::cuda {
namespace {

template <class T>
struct Best {
  T score = kHidden;
  int tag = 0;

  TX_DEVICE void take(T other, int other_tag) {
    if (other > score) *this = {other, other_tag};
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxChainThreads)
    decode_sequences(const __grid_constant__ CrfParams p, const ChainPlan plan, uint16_t* notes,
                     int64_t* best) {
  const Chain<T> chain(p, plan);
  const int64_t sequence = blockIdx.x;
  const int tags = p.tags;
  const T* const transitions = static_cast<const T*>(p.transitions);
  T* const scores = chain.values();
  notes += sequence * p.steps * tags;
  bool started = false;
  chain.for_each_step(
      sequence, false, [&](int64_t step) { return p.emission(sequence, step); },
      [&](int64_t step, int, T* row) {
        chain.for_each_tag([&](int tag) {
          Best<T> way;
#pragma unroll 4
          for (int before = 0; before < (started ? tags : 0); ++before) {
            way.take(scores[before] + transitions[before * tags + tag], before);
          }
          notes[step * tags + tag] = way.tag;
          row[tag] += started ? way.score : score_or_zero<T>(p.start, tag);
        });
        chain.shift_down(row, scores);
        __syncthreads();
        started = true;
      });
  if (threadIdx.x > 0) return;
  Best<T> last;
  for (int tag = 0; started && tag < tags; ++tag) {
    last.take(scores[tag] + score_or_zero<T>(p.end, tag), tag);
  }
  for (int64_t step = p.steps - 1, tag = last.tag; step >= 0; --step) {
    const bool real = p.is_real(sequence, step);
    best[sequence * p.steps + step] = real ? tag : -1;
    if (real) tag = notes[step * tags + tag];
  }
}

}  // namespace
}  // namespace tx::cuda

void tx::crf_decode(const CrfParams& p, int64_t* best, const Device& device) {
  using namespace cuda;
  const ChainPlan plan = ChainPlan::of(p);
  uint16_t* const notes = device.scratch<uint16_t>(p.batch * p.steps * p.tags);
  with_compute_type(p.emissions.dtype, [&]<class T>(T) {
    launch(decode_sequences<T>, plan.grid<T>(p, p.batch, p.tags), device, p, plan, notes, best);
  });
}
