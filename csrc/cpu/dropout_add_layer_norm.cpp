// Threads take even shares of the rows, and make all passes over a row while it is in cache. Each
// sums the weight and bias gradients of its share, and the shares are then added in order.
#include "dropout_add_layer_norm.h"

#include <cmath>

#include "cpu/dropout_row.h"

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

// Writes the row less its mean, and returns 1 / its standard deviation. Two passes, since the mean
// of squares loses the variance of a row that lies far from 0.
template <class T>
TX_INLINE T center(const T* row, int64_t size, T eps, T* centered) {
  const T mean =
      sum_over<T>(size, [&](int64_t i, auto extent) { return load(row + i, extent); }) / size;
  const T squares = sum_over<T>(size, [&](int64_t i, auto extent) {
    const Vec<T> deviation = load(row + i, extent) - mean;
    store(centered + i, deviation);
    return deviation * deviation;
  });
  return 1 / std::sqrt(squares / size + eps);
}

template <class T>
void forward_rows(const NormParams& p, int64_t begin, int64_t end) {
  const int64_t size = p.columns;
  const Buffer<T> weight = parameter_row<T>(p.weight, size, 1),
                  bias = parameter_row<T>(p.bias, size, 0);
  const Buffer<T> values_buffer(size), residual_buffer(size);
  T* const values = values_buffer;
  const DropoutRow<T> dropout(p.dropout, size);
  for (int64_t row = begin; row < end; ++row) {
    const T* x = read(p.x[row], size, values);
    const T* residual = read<T>(p.residual[row], size, residual_buffer);
    T* sum = p.sum ? destination(p.sum[row], values) : values;
    dropout.with_factors(p.dropout ? p.dropout.key(row) : RowKey{}, 0, size, [&](auto factors) {
      for_each_vector<T>(size, [&](int64_t i, auto extent) {
        store(sum + i, load(x + i, extent) * factors(i) + load(residual + i, extent), extent);
      });
    });
    if (p.sum) write(p.sum[row], size, sum);
    const T inverse_deviation = center<T>(sum, size, p.eps, values);
    const Row output = p.output[row];
    T* result = destination(output, values);
    for_each_vector<T>(size, [&](int64_t i, auto extent) {
      const Vec<T> normal = load(values + i) * inverse_deviation;
      store(result + i, normal * load(weight + i) + load(bias + i), extent);
    });
    write(output, size, result);
  }
}

// Adds this share's weight and bias gradients to `totals`, which has two rows of `stride`.
template <class T>
void backward_rows(const NormBackwardParams& p, int64_t begin, int64_t end, T* totals,
                   int64_t stride) {
  constexpr int64_t kRowsPerSubtotal = 256;  // short sums lose fewer bits
  const int64_t size = p.columns;
  const Buffer<T> weight = parameter_row<T>(p.weight, size, 1);
  const Buffer<T> normal_buffer(size), grad_buffer(size), extra_buffer(size), subtotals(2 * stride);
  T *const normals = normal_buffer, *const grad_weight = subtotals,
           *const grad_bias = subtotals + stride;
  const DropoutRow<T> dropout(p.dropout, size);
  for (int64_t row = begin; row < end; ++row) {
    if ((row - begin) % kRowsPerSubtotal == 0) std::fill_n(grad_weight, 2 * stride, T{0});
    const T inverse_deviation = center<T>(read(p.sum[row], size, normals), size, p.eps, normals);
    const T* grads = read<T>(p.grad_output[row], size, grad_buffer);
    Vec<T> grad_total{}, aligned_total{};
    for_each_vector<T>(size, [&](int64_t i, auto extent) {
      const Vec<T> normal = fill_missing(load(normals + i) * inverse_deviation, extent, 0);
      const Vec<T> grad = load(grads + i, extent), weighted = grad * load(weight + i, extent);
      store(normals + i, normal);
      // Kept as rounded: a fused product would not cancel against a mean of rounded ones.
      store(grad_buffer + i, weighted);
      store(grad_weight + i, load(grad_weight + i) + grad * normal);
      store(grad_bias + i, load(grad_bias + i) + grad);
      grad_total += weighted;
      aligned_total += weighted * normal;
    });
    const T grad_mean = sum_lanes(grad_total) / size,
            aligned_mean = sum_lanes(aligned_total) / size;
    const T* grad_sum = p.grad_sum ? read<T>(p.grad_sum[row], size, extra_buffer) : nullptr;
    T* result = destination<T>(p.grad_residual[row], grad_buffer);
    for_each_vector<T>(size, [&](int64_t i, auto extent) {
      const Vec<T> weighted = load(grad_buffer + i);
      const Vec<T> grad =
          (weighted - grad_mean - load(normals + i) * aligned_mean) * inverse_deviation;
      store(result + i, grad_sum ? grad + load(grad_sum + i, extent) : grad, extent);
    });
    write(p.grad_residual[row], size, result);
    if (p.grad_x) {
      T* dropped = destination<T>(p.grad_x[row], grad_buffer);
      const auto factors = dropout.draw(p.dropout.key(row), 0, size);
      for_each_vector<T>(size, [&](int64_t i, auto extent) {
        store(dropped + i, load(result + i, extent) * factors(i), extent);
      });
      write(p.grad_x[row], size, dropped);
    }
    if ((row + 1 - begin) % kRowsPerSubtotal == 0 || row + 1 == end) {
      add_row<T>(subtotals, 2 * stride, totals);
    }
  }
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
