// Threads take even shares of the rows, and make all passes over a group of them while it is in
// cache. Each sums the weight and bias gradients of its share, and the shares are then added in
// order.
#include "dropout_add_layer_norm.h"

#include "cpu/dropout_row.h"
#include "cpu/matrix.h"
#include "cpu/row_group.h"

namespace tx::cpu {
namespace {

// An affine parameter, or `neutral` in its place.
template <class T>
Buffer<T> parameter_row(const Rows& parameter, int64_t size, T neutral) {
  Buffer<T> row(size);
  if (parameter) {
    convert_from<T>(parameter[0], size, row);
  } else {
    std::fill_n(&row[0], size, neutral);
  }
  return row;
}

// Writes each row less its mean, and returns 1 / their standard deviations. Two passes, since the
// mean of squares loses the variance of a row that lies far from 0. Meanwhile it prefetches the
// `upcoming` rows, which pays in backward alone.
template <class T>
TX_INLINE Vec<T> center(const T* const* from, Vec<T> totals, int rows, T eps, const Matrix<T>& to,
                        const auto&... upcoming) {
  const int64_t size = to.columns();
  const Vec<T> means = totals / T(size);
  const Vec<T> squares = sum_of_each<T>(rows, [&](int row) TX_INLINE_LAMBDA {
    const T *const values = from[row], mean = means[row];
    T* const centered = to[row];
    return partial_sums<T>(size, [&, ... prefetch = upcoming.prefetcher(row)](
                                     int64_t i, auto extent) TX_INLINE_LAMBDA {
      (prefetch(i), ...);
      const Vec<T> deviation = load(values + i, extent) - mean;
      store(centered + i, deviation);
      return deviation * deviation;
    });
  });
  return 1 / sqrt(squares / T(size) + eps);
}

template <class T>
void forward_rows(const NormParams& p, int64_t begin, int64_t end) {
  const int64_t size = p.columns;
  const int group = group_size<T>(size);
  const Buffer<T> weight_buffer = parameter_row<T>(p.weight, size, 1),
                  bias_buffer = parameter_row<T>(p.bias, size, 0);
  const T *const weight = weight_buffer, *const bias = bias_buffer;
  RowReader<T> xs(p.x, begin, end, size, 1), residuals(p.residual, begin, end, size, 1);
  RowCursor outputs(p.output, begin), kept_sums(p.sum, begin);
  const Matrix<T> values(group, size);
  const DropoutRow<T> dropout(p.dropout, size);
  for_each_group(begin, end, group, [&](int64_t first, int rows) {
    const T* sums[kLanes<T>];
    const Vec<T> totals = sum_of_each<T>(rows, [&](int row) TX_INLINE_LAMBDA {
      const T *const x = xs.next(size), *const residual = residuals.next(size);
      T* const sum = values[row];
      sums[row] = sum;
      const RowKey key = p.dropout ? p.dropout.key(first + row) : RowKey{};
      const Vec<T> total = dropout.with_factors(key, 0, size, [&](auto factors) TX_INLINE_LAMBDA {
        return partial_sums<T>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
          const Vec<T> terms = load(x + i, extent) * factors(i) + load(residual + i, extent);
          store(sum + i, terms);
          return terms;
        });
      });
      if (p.sum)
        write_each<T>(kept_sums.next(), size, [&](int64_t i, auto) { return load(sum + i); });
      return total;
    });
    const Vec<T> inverse_deviations = center<T>(sums, totals, rows, p.eps, values);
    for (int row = 0; row < rows; ++row) {
      const T *const centered = values[row], inverse_deviation = inverse_deviations[row];
      write_each<T>(outputs.next(), size, [&](int64_t i, auto) TX_INLINE_LAMBDA {
        return load(centered + i) * inverse_deviation * load(weight + i) + load(bias + i);
      });
    }
  });
}

// Adds this share's weight and bias gradients to `totals`, which has two rows of `stride`.
template <class T>
void backward_rows(const NormBackwardParams& p, int64_t begin, int64_t end, T* totals,
                   int64_t stride) {
  constexpr int64_t kRowsPerSubtotal = 256;  // short sums lose fewer bits
  const int64_t size = p.columns;
  const int group = group_size<T>(size);
  const Buffer<T> weight_buffer = parameter_row<T>(p.weight, size, 1), subtotals(2 * stride);
  const T* const weight = weight_buffer;
  T *const grad_weight = subtotals, *const grad_bias = subtotals + stride;
  RowReader<T> all_sums(p.sum, begin, end, size, group);
  RowReader<T> grad_outputs(p.grad_output, begin, end, size, 1);
  RowReader<T> grad_sums(p.grad_sum, begin, end, size, 1);
  RowCursor grad_residuals(p.grad_residual, begin), grad_xs(p.grad_x, begin);
  const Matrix<T> all_centered(group, size), all_weighted(group, size);
  const DropoutRow<T> dropout(p.dropout, size);
  const bool drops = bool(p.grad_x);
  for_each_group(begin, end, group, [&](int64_t first, int rows) {
    if ((first - begin) % kRowsPerSubtotal == 0) std::fill_n(grad_weight, 2 * stride, T{0});
    const T* sums[kLanes<T>];
    const Vec<T> row_totals = sum_of_each<T>(rows, [&](int row) TX_INLINE_LAMBDA {
      const T* const sum = sums[row] = all_sums.next(size);
      return partial_sums<T>(size, [&](int64_t i, auto extent) { return load(sum + i, extent); });
    });
    const Vec<T> inverse_deviations = center<T>(sums, row_totals, rows, p.eps, all_centered,
                                                all_sums, grad_outputs, grad_residuals, grad_xs);
    Vec<T> aligned_totals[kLanes<T>];
    const Vec<T> grad_means =
        sum_of_each<T>(rows,
                       [&](int row) TX_INLINE_LAMBDA {
                         const T *const grads = grad_outputs.next(size),
                                        inverse_deviation = inverse_deviations[row];
                         T *const centered = all_centered[row], *const kept = all_weighted[row];
                         Vec<T> grad_total{}, aligned_total{};
                         for_each_vector<T>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
                           const Vec<T> normal =
                               fill_missing(load(centered + i) * inverse_deviation, extent, 0);
                           const Vec<T> grad = load(grads + i, extent),
                                        weighted = grad * load(weight + i, extent);
                           // Kept as rounded: a fused product would not cancel against a mean of
                           // rounded ones.
                           store(kept + i, weighted);
                           store(grad_weight + i, load(grad_weight + i) + grad * normal);
                           store(grad_bias + i, load(grad_bias + i) + grad);
                           grad_total += weighted;
                           aligned_total += weighted * normal;
                         });
                         aligned_totals[row] = aligned_total;
                         return grad_total;
                       }) /
        T(size);
    const Vec<T> aligned_means =
        sum_of_each<T>(rows, [&](int row) { return aligned_totals[row]; }) / T(size);
    for (int row = 0; row < rows; ++row) {
      const T *const grad_sum = grad_sums.next(size), *const centered = all_centered[row];
      const T grad_mean = grad_means[row], inverse_deviation = inverse_deviations[row];
      const T slope = aligned_means[row] * inverse_deviation;
      T* const grads = all_weighted[row];
      write_each<T>(grad_residuals.next(), size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
        Vec<T> grad =
            (load(grads + i) - grad_mean - load(centered + i) * slope) * inverse_deviation;
        if (grad_sum) grad += load(grad_sum + i, extent);
        if (drops) store(grads + i, grad);
        return grad;
      });
      if (!drops) continue;
      const auto factors = dropout.draw(p.dropout.key(first + row), 0, size);
      write_each<T>(grad_xs.next(), size,
                    [&](int64_t i, auto) TX_INLINE_LAMBDA { return load(grads + i) * factors(i); });
    }
    if ((first + rows - begin) % kRowsPerSubtotal == 0 || first + rows == end) {
      add_row<T>(subtotals, 2 * stride, totals);
    }
  });
}

}  // namespace
}  // namespace tx::cpu

void tx::dropout_add_layer_norm_forward(const NormParams& p, const Device&) {
  using namespace cpu;
  with_compute_type(p.output.dtype, [&]<class T>(T) {
    share_rows(row_workers(p.rows, p.columns), p.rows,
               [&](int64_t, int64_t begin, int64_t end) { forward_rows<T>(p, begin, end); });
  });
}

void tx::dropout_add_layer_norm_backward(const NormBackwardParams& p, const Device&) {
  using namespace cpu;
  with_compute_type(p.sum.dtype, [&]<class T>(T) {
    const int64_t workers = row_workers(p.rows, p.columns), stride = round_up(p.columns, 16);
    const Buffer<T> totals(workers * 2 * stride);
    std::fill_n(&totals[0], workers * 2 * stride, T{0});
    share_rows(workers, p.rows, [&](int64_t worker, int64_t begin, int64_t end) {
      backward_rows<T>(p, begin, end, totals + worker * 2 * stride, stride);
    });
    for (int64_t worker = 1; worker < workers; ++worker) {
      add_row<T>(totals + worker * 2 * stride, 2 * stride, totals);
    }
    write<T>(p.grad_weight[0], p.columns, totals);
    write<T>(p.grad_bias[0], p.columns, totals + stride);
  });
}
