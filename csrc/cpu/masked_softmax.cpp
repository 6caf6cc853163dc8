// Threads take even shares of the rows. Memory is read and written once; the passes in between run
// on one row in cache, and stop at its last visible column.
#include "masked_softmax.h"

#include "common/softmax.h"
#include "cpu/exp.h"
#include "cpu/rows.h"

namespace tx::cpu {
namespace {

template <class T>
int64_t without_hidden_end(const T* bias, int64_t size) {
  const auto hidden = [](Vec<T> b) { return max_lanes(b == -kInfinity<T> ? b : Vec<T>{}) != 0; };
  while (size >= kLanes<T> && hidden(load(bias + size - kLanes<T>))) size -= kLanes<T>;
  return size;
}

template <class T>
void forward_rows(const MaskedSoftmaxParams& p, int64_t begin, int64_t end) {
  const Buffer<T> values_buffer(p.columns), bias_buffer(p.mask ? p.columns : 0);
  T* const values = values_buffer;
  const T scale = p.scale;
  const char* mask_in_use = nullptr;  // neighbouring rows often share one mask row
  const T* bias = nullptr;
  int64_t mask_limit = p.columns;
  for (int64_t row = begin; row < end; ++row) {
    if (p.mask && p.mask[row].data != mask_in_use) {
      mask_in_use = p.mask[row].data;
      bias = read<T>(p.mask[row], p.columns, bias_buffer);
      mask_limit = without_hidden_end(bias, p.columns);
    }
    const int64_t query = p.causal == Causal::None ? 0 : row % p.queries;
    const int64_t size = std::min(mask_limit, key_limit(p.causal, query, p.queries, p.columns));
    const T* scores = read(p.scores[row], size, values);
    const T shift = softmax_shift(max_over<T>(size, [&](int64_t i, auto extent) {
      Vec<T> biased = load(scores + i, extent) * scale;
      if (bias) biased = add_bias(biased, load(bias + i, extent));
      store(values + i, biased);
      return biased;
    }));
    const T sum = sum_over<T>(size, [&](int64_t i, auto) {
      const Vec<T> weights = exp_nonpositive(load(values + i) - shift);
      store(values + i, weights);
      return weights;
    });
    const Row weights = p.weights[row];
    write_scaled(weights, size, values, inverse_or_zero(sum));
    if (size < p.columns) write_zeros(weights.from(size), p.columns - size);
  }
}

template <class T>
void backward_rows(const MaskedSoftmaxBackwardParams& p, int64_t begin, int64_t end) {
  const Buffer<T> grad_buffer(p.columns), weights_buffer(p.columns);
  const T scale = p.scale;
  for (int64_t row = begin; row < end; ++row) {
    const T* grads = read<T>(p.grad_weights[row], p.columns, grad_buffer);
    const T* weights = read<T>(p.weights[row], p.columns, weights_buffer);
    const auto term = [&](int64_t i, auto extent, T offset) {
      return weighted(load(weights + i, extent), load(grads + i, extent) - offset);
    };
    const T mean =
        sum_over<T>(p.columns, [&](int64_t i, auto extent) { return term(i, extent, 0); });
    const Row grad_scores = p.grad_scores[row];
    T* result = destination<T>(grad_scores, grad_buffer);
    for_each_vector<T>(p.columns, [&](int64_t i, auto extent) {
      store(result + i, term(i, extent, mean) * scale, extent);
    });
    write(grad_scores, p.columns, result);
  }
}

}  // namespace
}  // namespace tx::cpu

void tx::masked_softmax_forward(const MaskedSoftmaxParams& p, const Device&) {
  using namespace cpu;
  with_compute_type(p.scores.dtype, [&]<class T>(T) {
    share_rows(row_workers(p.rows, p.columns), p.rows,
               [&](int64_t, int64_t begin, int64_t end) { forward_rows<T>(p, begin, end); });
  });
}

void tx::masked_softmax_backward(const MaskedSoftmaxBackwardParams& p, const Device&) {
  using namespace cpu;
  with_compute_type(p.weights.dtype, [&]<class T>(T) {
    share_rows(row_workers(p.rows, p.columns), p.rows,
               [&](int64_t, int64_t begin, int64_t end) { backward_rows<T>(p, begin, end); });
  });
}
