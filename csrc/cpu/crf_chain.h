// What the CRF's CPU kernels share: its scores as padded rows, and the real steps of its sequences.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "cpu/elements.h"
#include "cpu/exp.h"
#include "cpu/matrix.h"
#include "crf.h"

namespace tx::cpu {

// Rows are padded to whole vectors with tags that nothing can reach.
template <class T>
struct Scores {
  explicit Scores(const CrfParams& p)
      : tags(p.tags),
        padded(round_up(tags, kLanes<T>)),
        from(padded, tags),
        into(padded, tags),
        start(padded),
        end(padded) {
    const T* const transitions = static_cast<const T*>(p.transitions);
    for (int64_t i = 0; i < padded; ++i) {
      T* const rest = i < tags ? std::copy_n(transitions + i * tags, tags, from[i]) : from[i];
      std::fill(rest, from[i] + padded, kHidden);
    }
    transpose_into(from, into);
    for (int64_t i = 0; i < padded; ++i) {
      start[i] = i < tags ? score_or_zero<T>(p.start, i) : kHidden;
      end[i] = i < tags ? score_or_zero<T>(p.end, i) : kHidden;
    }
  }

  void transpose_into(const Matrix<T>& source, const Matrix<T>& target) const {
    for_each_tag_vector([&](int64_t row) {
      for_each_tag_vector([&](int64_t column) {
        store_transposed(target[column] + row, target[1] - target[0],
                         [&](int i) { return load(source[row + i] + column); });
      });
    });
  }

  template <class Body>
  TX_INLINE void for_each_tag_vector(Body body) const {
    for (int64_t i = 0; i < padded; i += kLanes<T>) body(i);
  }

  // The largest of a + b. Skips NaN.
  TX_INLINE T largest_sum(const T* a, const T* b) const {
    Vec<T> largest = splat(-kInfinity<T>);
    for_each_tag_vector([&](int64_t i) { largest = max(load(a + i) + load(b + i), largest); });
    return max_lanes(largest);
  }

  // Sets `row` to incoming + emission - shift, so that its largest is 0, and gives the shift.
  TX_INLINE T emit(const T* incoming, const Row& emission, T* row) const {
    Vec<T> largest = splat(-kInfinity<T>);
    for_each_vector<T>(tags, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      const Vec<T> scores = load(incoming + i) + load_as<T>(emission, i, extent);
      store(row + i, fill_missing(scores, extent, -kInfinity<T>));
      largest = max(load(row + i), largest);
    });
    const T shift = softmax_shift(max_lanes(largest));
    for_each_tag_vector([&](int64_t i) { store(row + i, load(row + i) - shift); });
    return shift;
  }

  const int64_t tags, padded;
  const Matrix<T> from, into;  // [from][to] and [to][from]
  const Buffer<T> start, end;
};

// The real steps of every sequence, and the sequences from the longest down.
class RealSteps {
 public:
  explicit RealSteps(const CrfParams& p)
      : order(p.batch), width_(p.mask ? p.steps : 0), counts_(p.batch, p.steps) {
    steps_.resize(p.mask ? p.batch * p.steps : p.steps);
    if (!p.mask) std::iota(steps_.begin(), steps_.end(), 0);
    for (int64_t sequence = 0; p.mask && sequence < p.batch; ++sequence) {
      int64_t count = 0;
      for (int64_t step = 0; step < p.steps; ++step) {
        steps_[sequence * width_ + count] = step;
        count += p.is_real(sequence, step);
      }
      counts_[sequence] = count;
    }
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return counts_[a] > counts_[b]; });
    const double real = std::accumulate(counts_.begin(), counts_.end(), 0.0);
    workers = clamp(threads_for(real * (p.tags * p.tags + 1024), 1 << 18), 1, p.batch + !p.batch);
  }

  std::span<const int64_t> operator[](int64_t sequence) const {
    return {steps_.data() + sequence * width_, size_t(counts_[sequence])};
  }

  // One worker's sequences, from the longest down. They are dealt back and forth, to even the work.
  std::vector<int64_t> share(int64_t worker) const {
    std::vector<int64_t> mine;
    for (size_t first = 0, round = 0; first < order.size(); first += workers, ++round) {
      const size_t place = first + (round % 2 ? workers - 1 - worker : worker);
      if (place < order.size()) mine.push_back(order[place]);
    }
    return mine;
  }

  std::vector<int64_t> order;
  int64_t workers;

 private:
  int64_t width_;
  std::vector<int64_t> counts_, steps_;
};

}  // namespace tx::cpu
