// Moves rows of any type and stride in and out of the compute type T (float or double). Kernels are
// therefore compiled for those two alone, and work in place on rows that are already dense T.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "common/rows.h"
#include "cpu/elements.h"
#include "cpu/reduce.h"
#include "threads.h"

namespace tx::cpu {

// Uninitialised memory that starts on a cache line, and has a spare one at its end.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0)
      : memory_(size ? new char[size * sizeof(T) + 2 * kLine] : nullptr) {}
  operator T*() const {
    return reinterpret_cast<T*>((uintptr_t(memory_.get()) + kLine - 1) & -kLine);
  }

 private:
  static constexpr uintptr_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

template <class T>
TX_INLINE bool is_dense(const Row& row) {
  return row.dtype == kDtype<T> && row.step == 1;
}

// A bool row becomes a bias: 0 for true, -infinity for false.
template <class T>
void convert_from(Row row, int64_t size, T* to);
// The row must have a step of 1.
template <class T>
void convert_to(Row row, int64_t size, const T* from);

// The row's values: in place, or converted into `buffer`.
template <class T>
TX_INLINE const T* read(const Row& row, int64_t size, T* buffer) {
  if (is_dense<T>(row)) return reinterpret_cast<const T*>(row.data);
  convert_from(row, size, buffer);
  return buffer;
}

// Copies the row, times `factor`, and fills its last vector with zeros.
template <class T>
TX_INLINE void read_padded(const Row& row, int64_t size, T* to, T factor = 1) {
  Row source = row;
  if (row.step != 1 || !is_computed_as<T>(row.dtype)) [[unlikely]] {
    convert_from(row, size, to);
    source = {reinterpret_cast<char*>(to), 1, kDtype<T>};
  }
  with_constant_type<T>(source.dtype, [&](auto dtype) TX_INLINE_LAMBDA {
    for_each_vector<T>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      store(to + i, load_as<T>({source.data, 1, dtype}, i, extent) * factor);
    });
  });
}

// Sets a row whose step is 1 to the vectors value_at(i, extent).
template <class T, class ValueAt>
TX_INLINE void write_each(const Row& row, int64_t size, ValueAt value_at) {
  with_constant_type<T>(row.dtype, [&](auto dtype) TX_INLINE_LAMBDA {
    for_each_vector<T>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      store_as({row.data, 1, dtype}, i, value_at(i, extent), extent);
    });
  });
}

// Where to compute a row before passing it to write(): in place, or `buffer`.
template <class T>
TX_INLINE T* destination(const Row& row, T* buffer) {
  return is_dense<T>(row) ? reinterpret_cast<T*>(row.data) : buffer;
}

template <class T>
TX_INLINE void write(const Row& row, int64_t size, const T* values) {
  if (reinterpret_cast<const char*>(values) != row.data) convert_to(row, size, values);
}

template <class T>
TX_INLINE void scale_row(const T* from, int64_t size, T factor, T* to) {
  for_each_vector<T>(size, [&](int64_t i, auto extent) {
    store(to + i, load(from + i, extent) * factor, extent);
  });
}

template <class T>
TX_INLINE void write_scaled(const Row& row, int64_t size, const T* values, T factor) {
  write_each<T>(row, size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
    return load(values + i, extent) * factor;
  });
}

template <class T>
TX_INLINE void add_row(const T* from, int64_t size, T* to) {
  for_each_vector<T>(size, [&](int64_t i, auto extent) {
    store(to + i, load(to + i, extent) + load(from + i, extent), extent);
  });
}

inline void write_zeros(const Row& row, int64_t size) {
  std::memset(row.data, 0, size * size_of(row.dtype));
}

// How many threads share rows of equal cost.
inline int64_t row_workers(int64_t rows, int64_t columns) {
  constexpr double kRowOverhead = 32, kGrain = 16384;  // in elements
  return std::min(rows, threads_for(rows * (columns + kRowOverhead), kGrain));
}

// Calls body(worker, begin, end) on an even share of the rows for each worker.
template <class Body>
void share_rows(int64_t workers, int64_t rows, Body body) {
  run_workers(workers, [&](int64_t worker) {
    body(worker, rows * worker / workers, rows * (worker + 1) / workers);
  });
}

}  // namespace tx::cpu
