// One panel of b stays in the first-level cache while register tiles run down the rows of a.
#include "cpu/gemm.h"

#include <algorithm>

namespace tx::cpu {
namespace {

template <int Rows, int Vectors, class T>
TX_INLINE void register_tile(int64_t depth, LeftMatrix<T> a, RightMatrix<T> b, ResultMatrix<T> c) {
  Vec<T> sums[Rows][Vectors] = {};
  const T *left = a.data, *right = b.data;
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, left += a.column_stride, right += b.row_stride) {
    Vec<T> columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * kLanes<T>);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec<T> element = splat(left[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += element * columns[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      T* result = c.data + r * c.row_stride + v * kLanes<T>;
      store(result, c.update == Update::Add ? load(result) + sums[r][v] : sums[r][v]);
    }
  }
}

// Runs tiles of Rows x Vectors while they fit, and hands what is left to smaller ones.
template <int Rows, int Vectors, class T>
__attribute__((noinline)) void panel(int64_t rows, int64_t vectors, int64_t depth, LeftMatrix<T> a,
                                     RightMatrix<T> b, ResultMatrix<T> c) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return panel<Rows, Vectors - 1>(rows, vectors, depth, a, b, c);
  }
  for (; rows >= Rows; rows -= Rows, a.data += Rows * a.row_stride, c.data += Rows * c.row_stride) {
    register_tile<Rows, Vectors>(depth, a, b, c);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) panel<Rows - 1, Vectors>(rows, vectors, depth, a, b, c);
  }
}

}  // namespace

template <class T>
void gemm(int64_t rows, int64_t columns, int64_t depth, LeftMatrix<T> a, RightMatrix<T> b,
          ResultMatrix<T> c) {
  for (; columns > 0; columns -= kPanel<T>, b.data += b.panel_stride, c.data += kPanel<T>) {
    panel<kTileRows, kTileVectors>(rows, ceil_div(columns, kLanes<T>), depth, a, b, c);
  }
}

template void gemm(int64_t, int64_t, int64_t, LeftMatrix<float>, RightMatrix<float>,
                   ResultMatrix<float>);
template void gemm(int64_t, int64_t, int64_t, LeftMatrix<double>, RightMatrix<double>,
                   ResultMatrix<double>);

}  // namespace tx::cpu
