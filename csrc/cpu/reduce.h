// Sums and maxima: across a vector's lanes, along a row, and along several rows at once.
#pragma once

#include "cpu/simd.h"

namespace tx::cpu {

constexpr auto kAdd = [](auto a, auto b) TX_INLINE_LAMBDA { return a + b; };
constexpr auto kMax = [](auto a, auto b) TX_INLINE_LAMBDA { return max(a, b); };

// The low half of the lanes, or the high one.
template <int Which, class V>
TX_INLINE auto half(V vector) {
  return [&]<int... I>(std::integer_sequence<int, I...>) TX_INLINE_LAMBDA {
    return __builtin_shufflevector(vector, vector, (I + Which * kLanesOf<V> / 2)...);
  }(std::make_integer_sequence<int, kLanesOf<V> / 2>{});
}

template <class V, class Combine>
TX_INLINE Scalar<V> reduce(V vector, Combine combine) {
  if constexpr (kLanesOf<V> == 2) {
    return combine(vector[0], vector[1]);
  } else {
    using Half = Vec<Scalar<V>, kLanesOf<V> / 2>;
    return reduce(combine(Half(half<0>(vector)), Half(half<1>(vector))), combine);
  }
}

template <class V>
TX_INLINE Scalar<V> sum_lanes(V vector) {
  return reduce(vector, kAdd);
}

template <class V>
TX_INLINE Scalar<V> max_lanes(V vector) {
  return reduce(vector, kMax);
}

// Combines term(i, extent) over a row, in four chains so that latency does not bound the loop.
template <class T, class Term, class Combine>
TX_INLINE Vec<T> fold(int64_t size, T identity, Term term, Combine combine) {
  constexpr int kStep = kLanes<T>;
  Vec<T> a = splat(identity), b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 * kStep <= size; i += 4 * kStep) {
    a = combine(term(i, Whole{}), a);
    b = combine(term(i + kStep, Whole{}), b);
    c = combine(term(i + 2 * kStep, Whole{}), c);
    d = combine(term(i + 3 * kStep, Whole{}), d);
  }
  for (; i + kStep <= size; i += kStep) a = combine(term(i, Whole{}), a);
  if (const Part part{size - i}; i < size) {
    b = combine(fill_missing(term(i, part), part, identity), b);
  }
  return combine(combine(a, b), combine(c, d));
}

// Each gives a vector whose lanes have yet to be combined. Maxima skip NaN.
template <class T, class Term>
TX_INLINE Vec<T> partial_sums(int64_t size, Term term) {
  return fold(size, T{0}, term, kAdd);
}
template <class T, class Term>
TX_INLINE Vec<T> partial_maxima(int64_t size, Term term) {
  return fold(size, -kInfinity<T>, term, kMax);
}

template <class T, class Term>
TX_INLINE T sum_over(int64_t size, Term term) {
  return sum_lanes(partial_sums<T>(size, term));
}
template <class T, class Term>
TX_INLINE T max_over(int64_t size, Term term) {
  return max_lanes(partial_maxima<T>(size, term));
}

// Lane i of the result combines the lanes of rows[i], which are overwritten.
template <class V, class Combine, int Block = kLanesOf<V> / 2>
TX_INLINE V reduce_each(V (&rows)[kLanesOf<V>], Combine combine) {
#pragma GCC unroll 16
  for (int row = 0; row < Block; ++row) {
    swap_blocks<Block>(rows[row], rows[row + Block]);
    rows[row] = combine(rows[row], rows[row + Block]);
  }
  if constexpr (Block > 1) return reduce_each<V, Combine, Block / 2>(rows, combine);
  return rows[0];
}

// The same for partial(0) to partial(count - 1), called in order; count is at least 1. Both ways
// pair the lanes alike, so a row's result does not depend on how many rows there are.
template <class T, class Partial, class Combine>
TX_INLINE Vec<T> reduce_partials(int count, Partial partial, Combine combine) {
  Vec<T> partials[kLanes<T>];
  int done = 0;
  do {
    partials[done] = partial(done);
  } while (++done < count);
  if (count == 1) return splat(reduce(partials[0], combine));
  Vec<T> rows[kLanes<T>];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<T>; ++row) rows[row] = partials[row < count ? row : 0];
  return reduce_each(rows, combine);
}

template <class T, class Partial>
TX_INLINE Vec<T> sum_of_each(int count, Partial partial) {
  return reduce_partials<T>(count, partial, kAdd);
}
template <class T, class Partial>
TX_INLINE Vec<T> max_of_each(int count, Partial partial) {
  return reduce_partials<T>(count, partial, kMax);
}

}  // namespace tx::cpu
