// Each thread takes its sequences through their real steps a few at a time, so that a step is one
// small matrix product, and the latency of one sequence hides behind the others.
//
// Backward needs no second set of scores. With w = exp(alpha), E = exp(transitions) and s = w E,
// the marginals m of a step give those of the step before as w * (E (m / s)), and the expected
// count of a transition is E times the sum of the outer products of w and m / s.
#include <cmath>

#include "cpu/crf_chain.h"
#include "cpu/log.h"

namespace tx::cpu {
namespace {

constexpr int64_t kGroup = kTileRows;
constexpr int64_t kPendingRows = 96;  // of outer products, between two sums into the counts

template <class T>
struct Chain : Scores<T> {
  explicit Chain(const CrfParams& p)
      : Scores<T>(p), weights(this->padded, p.tags), shifts(this->padded), p(p), real(p) {
    weights.clear(p.tags, this->padded - p.tags);
    this->for_each_tag_vector([&](int64_t j) {
      Vec<T> shift = splat(-kInfinity<T>);
      for (int64_t i = 0; i < p.tags; ++i) shift = max(load(this->from[i] + j), shift);
      store(shifts + j, shift);
      // A tag that nothing leads to gets weights of 1, so that its sum is never redone.
      for (int64_t i = 0; i < p.tags; ++i) {
        const Vec<T> score = load(this->from[i] + j);
        store(weights[i] + j, exp_nonpositive(score == shift ? Vec<T>{} : score - shift));
      }
    });
  }

  T* alpha(int64_t sequence, int64_t step) const {
    return static_cast<T*>(p.alphas) + (sequence * p.steps + step) * p.tags;
  }

  // Gives the log of the sum of exp(a + b), and leaves each term's share of it in `shares`.
  T softmax_of_sum(const T* a, const T* b, T* shares) const {
    const T shift = softmax_shift(this->largest_sum(a, b));
    const T sum = sum_over<T>(this->padded, [&](int64_t i, auto) {
      store(shares + i, exp_nonpositive(load(a + i) + load(b + i) - shift));
      return load(shares + i);
    });
    scale_row(shares, this->padded, inverse_or_zero(sum), shares);
    return shift + std::log(sum);
  }

  // Calls body(tag) for the sums in one vector that underflow may have spoilt.
  template <class Body>
  TX_INLINE void for_each_unsafe(int64_t first, Vec<T> sums, Body body) const {
    if (!any_at_most(sums, splat(T(kSmallestSafeSum)))) [[likely]]
      return;
    for (int lane = 0; lane < kLanes<T> && first + lane < p.tags; ++lane) {
      if (sums[lane] <= T(kSmallestSafeSum)) body(first + lane);
    }
  }

  TX_INLINE void exponentiate(const T* from, T* to) const {
    this->for_each_tag_vector([&](int64_t i) { store(to + i, exp_nonpositive(load(from + i))); });
  }

  // Calls body(group) on a worker's sequences, each group from its longest down.
  template <class Body>
  void for_each_group(int64_t worker, Body body) const {
    const std::vector<int64_t> mine = real.share(worker);
    for (size_t first = 0; first < mine.size(); first += kGroup) {
      body(std::span(mine).subspan(first, std::min<size_t>(kGroup, mine.size() - first)));
    }
  }

  // How many of a group's sequences have more than this many real steps.
  int64_t longer_than(std::span<const int64_t> group, size_t count) const {
    return std::ranges::count_if(group, [&](int64_t i) { return real[i].size() > count; });
  }

  const Matrix<T> weights;  // exp(transitions - shifts)
  const Buffer<T> shifts;   // the largest transition into each tag
  const CrfParams& p;
  const RealSteps real;
};

template <class T>
double path_score(const Chain<T>& chain, int64_t sequence) {
  const CrfParams& p = chain.p;
  if (!p.path || chain.real[sequence].empty()) return 0;
  double score = 0;
  const T* onward = chain.start;
  int tag = 0;
  for (const int64_t step : chain.real[sequence]) {
    tag = p.tag(sequence, step);
    score += double(onward[tag]) + scalar_as<T>(p.emission(sequence, step), tag);
    onward = chain.from[tag];
  }
  return score + chain.end[tag];
}

template <class T>
void forward_share(const Chain<T>& chain, int64_t worker) {
  const CrfParams& p = chain.p;
  const Matrix<T> alphas(kGroup, p.tags), weights(kGroup, p.tags), incoming(kGroup, p.tags);
  const Buffer<T> shares(chain.padded);
  chain.for_each_group(worker, [&](std::span<const int64_t> group) {
    double log_partitions[kGroup] = {};
    for (const int64_t sequence : group) {
      if (int64_t(chain.real[sequence].size()) == p.steps) continue;
      std::fill_n(chain.alpha(sequence, 0), p.steps * p.tags, T{0});
    }
    // Each stage runs over all rows, so that their chains of operations overlap.
    for (int64_t k = 0, rows; (rows = chain.longer_than(group, k)); ++k) {
      if (k > 0) {
        for (int64_t row = 0; row < rows; ++row) chain.exponentiate(alphas[row], weights[row]);
        gemm(rows, p.tags, p.tags, weights.left(0), chain.weights.right(0),
             incoming.assigned(0, 0));
        for (int64_t row = 0; row < rows; ++row) {
          chain.for_each_tag_vector([&](int64_t j) {
            const Vec<T> sums = load(incoming[row] + j);
            store(incoming[row] + j, log_positive(sums) + load(chain.shifts + j));
            chain.for_each_unsafe(j, sums, [&](int64_t tag) {
              incoming[row][tag] = chain.softmax_of_sum(alphas[row], chain.into[tag], shares);
            });
          });
        }
      }
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t step = chain.real[group[row]][k];
        log_partitions[row] += chain.emit(k > 0 ? incoming[row] : chain.start,
                                          p.emission(group[row], step), alphas[row]);
        scale_row(alphas[row], p.tags, T{1}, chain.alpha(group[row], step));
      }
    }
    for (size_t row = 0; row < group.size(); ++row) {
      if (!chain.real[group[row]].empty()) {
        log_partitions[row] += chain.softmax_of_sum(alphas[row], chain.end, shares);
      }
      static_cast<T*>(p.likelihoods)[group[row]] =
          log_likelihood(path_score(chain, group[row]), log_partitions[row]);
    }
  });
}

// One worker's part of backward, and its sums for the parameters' gradients.
template <class T>
class BackwardShare {
 public:
  BackwardShare(const Chain<T>& chain, const Matrix<T>& weights_into)
      : chain_(chain), p_(chain.p), tags_(p_.tags), weights_into_(weights_into) {
    sums.clear(0, tags_ + 2);
  }

  void run(int64_t worker) {
    const FlushDenormals flush;
    chain_.for_each_group(worker, [&](std::span<const int64_t> group) { run_group(group); });
    add_pending();
  }

 private:
  T grad(int64_t sequence) const { return static_cast<const T*>(p_.likelihoods)[sequence]; }

  // Sequences end together and so start apart: round k is each one's k-th step from its end.
  void run_group(std::span<const int64_t> group) {
    for (size_t row = 0; row < group.size(); ++row) {
      const auto steps = chain_.real[group[row]];
      if (int64_t(steps.size()) < p_.steps) {
        write_zeros(p_.emission(group[row], 0), p_.steps * tags_);
      }
      if (steps.empty()) continue;
      load_alpha(group[row], steps.back(), alphas_[row]);
      chain_.softmax_of_sum(alphas_[row], chain_.end, marginals_[row]);
      add_gradient(group[row], steps.back(), marginals_[row], sums[tags_ + 1]);
    }
    for (int64_t k = 0, rows; (rows = chain_.longer_than(group, k)); ++k) {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t sequence = group[row];
        const auto steps = chain_.real[sequence].first(chain_.real[sequence].size() - k);
        write_gradient(sequence, steps.back(), marginals_[row]);
        if (steps.size() == 1) {
          add_gradient(sequence, steps[0], marginals_[row], sums[tags_]);
          continue;
        }
        const int64_t before = steps[steps.size() - 2];
        load_alpha(sequence, before, alphas_[row]);
        if (!p_.path) continue;
        sums[p_.tag(sequence, before)][p_.tag(sequence, steps.back())] += grad(sequence);
      }
      step_back(group.first(chain_.longer_than(group, k + 1)));
    }
  }

  TX_INLINE void load_alpha(int64_t sequence, int64_t step, T* to) const {
    const T* const from = chain_.alpha(sequence, step);
    for_each_vector<T>(tags_, [&](int64_t i, auto extent) {
      store(to + i, fill_missing(load(from + i, extent), extent, -kInfinity<T>));
    });
  }

  // The gradient of a step's scores: whether a tag is on the path, less its marginal.
  template <class Use>
  TX_INLINE void with_gradient(int64_t sequence, int64_t step, const T* marginals, Use use) const {
    const T tag = p_.tag(sequence, step), factor = grad(sequence);
    for_each_vector<T>(tags_, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      const Vec<T> on_path = lane_indices<T>() + T(i) == tag ? splat(T{1}) : Vec<T>{};
      use(i, (load(marginals + i) - on_path) * -factor, extent);
    });
  }

  TX_INLINE void write_gradient(int64_t sequence, int64_t step, const T* marginals) const {
    const Row row = p_.emission(sequence, step);
    with_gradient(sequence, step, marginals,
                  [&](int64_t i, Vec<T> values, auto extent) { store_as(row, i, values, extent); });
  }

  void add_gradient(int64_t sequence, int64_t step, const T* marginals, T* to) const {
    with_gradient(sequence, step, marginals,
                  [&](int64_t i, Vec<T> values, auto) { store(to + i, load(to + i) + values); });
  }

  // Turns the marginals of a step into those of the step before, whose scores are in alphas_.
  void step_back(std::span<const int64_t> group) {
    const int64_t rows = group.size();
    if (pending_ + rows > kPendingRows) add_pending();
    const int64_t first = pending_;
    pending_ += rows;
    for (int64_t row = 0; row < rows; ++row) {
      chain_.exponentiate(alphas_[row], weights_[first + row]);
    }
    gemm(rows, tags_, tags_, weights_.left(first), chain_.weights.right(0),
         ratios_.assigned(first, 0));
    for (int64_t row = 0; row < rows; ++row) {
      T* const ratios = ratios_[first + row];
      chain_.for_each_tag_vector([&](int64_t j) { store(redone_[row] + j, Vec<T>{}); });
      chain_.for_each_tag_vector([&](int64_t j) {
        const Vec<T> totals = load(ratios + j), marginals = load(marginals_[row] + j);
        store(ratios + j, totals <= T(kSmallestSafeSum) ? Vec<T>{} : marginals / totals);
        chain_.for_each_unsafe(j, marginals == 0 ? splat(T{1}) : totals,
                               [&](int64_t tag) { redo(row, tag, grad(group[row])); });
      });
    }
    gemm(rows, tags_, tags_, ratios_.left(first), weights_into_.right(0),
         marginals_.assigned(0, 0));
    for (int64_t row = 0; row < rows; ++row) {
      T* const marginals = marginals_[row];
      Vec<T> total{};
      chain_.for_each_tag_vector([&](int64_t i) {
        const Vec<T> weights = load(weights_[first + row] + i);
        store(marginals + i, load(marginals + i) * weights + load(redone_[row] + i));
        store(weights_[first + row] + i, weights * grad(group[row]));
        total += load(marginals + i);
      });
      // They add up to 1 but for rounding, which would build up over a long sequence.
      scale_row(marginals, chain_.padded, inverse_or_zero(sum_lanes(total)), marginals);
    }
  }

  void redo(int64_t row, int64_t tag, T factor) {
    chain_.softmax_of_sum(alphas_[row], chain_.into[tag], shares_);
    for (int64_t before = 0; before < tags_; ++before) {
      const T both = shares_[before] * marginals_[row][tag];
      redone_[row][before] += both;
      sums[before][tag] -= both * factor;
    }
  }

  void add_pending() {
    for (int64_t first = 0; pending_ && first < tags_; first += kPendingRows) {
      const int64_t rows = std::min(kPendingRows, tags_ - first);
      gemm(rows, tags_, pending_, weights_.transposed(0, first), ratios_.right(0),
           products_.assigned(0, 0));
      for (int64_t row = 0; row < rows; ++row) {
        T* const to = sums[first + row];
        chain_.for_each_tag_vector([&](int64_t j) {
          store(to + j,
                load(to + j) - load(products_[row] + j) * load(chain_.weights[first + row] + j));
        });
      }
    }
    pending_ = 0;
  }

  const Chain<T>& chain_;
  const CrfParams& p_;
  const int64_t tags_;
  const Matrix<T>& weights_into_;
  const Matrix<T> alphas_{kGroup, tags_}, marginals_{kGroup, tags_}, redone_{kGroup, tags_};
  const Matrix<T> weights_{kPendingRows, tags_}, ratios_{kPendingRows, tags_};
  const Matrix<T> products_{kPendingRows, tags_};
  const Buffer<T> shares_{chain_.padded};
  int64_t pending_ = 0;

 public:
  const Matrix<T> sums{tags_ + 2, tags_};  // for the transitions, then start, then end
};

template <class T>
void backward(const CrfParams& p, const CrfGradients& grads) {
  const Chain<T> chain(p);
  const Matrix<T> weights_into(chain.padded, p.tags);
  chain.transpose_into(chain.weights, weights_into);
  std::vector<std::unique_ptr<BackwardShare<T>>> shares(chain.real.workers);
  run_workers(shares.size(), [&](int64_t worker) {
    shares[worker] = std::make_unique<BackwardShare<T>>(chain, weights_into);
    shares[worker]->run(worker);
  });
  for (int64_t row = 0; row < p.tags + 2; ++row) {
    T* const to = row < p.tags ? static_cast<T*>(grads.transitions) + row * p.tags
                               : static_cast<T*>(row == p.tags ? grads.start : grads.end);
    std::fill_n(to, p.tags, T{0});
    for (const auto& share : shares) add_row(share->sums[row], p.tags, to);
  }
}

}  // namespace
}  // namespace tx::cpu

void tx::crf_forward(const CrfParams& p, const Device&) {
  using namespace cpu;
  with_compute_type(p.emissions.dtype, [&]<class T>(T) {
    const Chain<T> chain(p);
    run_workers(chain.real.workers, [&](int64_t worker) {
      const FlushDenormals flush;
      forward_share(chain, worker);
    });
  });
}

void tx::crf_backward(const CrfParams& p, const CrfGradients& grads, const Device&) {
  with_compute_type(p.emissions.dtype, [&]<class T>(T) { cpu::backward<T>(p, grads); });
}
