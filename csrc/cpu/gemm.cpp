// One panel of b stays in the first-level cache while register tiles run down the rows of a.
#include "cpu/gemm.h"

#include <algorithm>

namespace tx::cpu {
namespace {

template <bool Pairs, class V>
TX_INLINE V add_product(V sums, V a, V b) {
#ifdef __AVX512F__
  if constexpr (Pairs) {
    // As an intrinsic it would need a build of its own.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
#endif
  return sums + a * b;
}

template <int Rows, int Vectors, bool Pairs, class T>
TX_INLINE void register_tile(int64_t depth, LeftMatrix<T> a, RightMatrix<T> b, ResultMatrix<T> c) {
  // A tile of few sums takes several of each in turn, or every step would wait for the last.
  constexpr int kChains = Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 4 ? 2 : 1;
  Vec<T> sums[kChains][Rows][Vectors] = {};
  const T *left = a.data, *right = b.data;
  const auto step = [&](Vec<T>(&chain)[Rows][Vectors]) TX_INLINE_LAMBDA {
    Vec<T> columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = load(right + v * kLanes<T>);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vec<T> element = splat(left[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        chain[r][v] = add_product<Pairs>(chain[r][v], element, columns[v]);
    }
    left += a.column_stride, right += b.row_stride;
  };
  for (; kChains > 1 && depth >= kChains; depth -= kChains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) step(sums[chain]);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) step(sums[0]);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      Vec<T> sum = sums[0][r][v];
#pragma GCC unroll 4
      for (int chain = 1; chain < kChains; ++chain) sum += sums[chain][r][v];
      T* result = c.data + r * c.row_stride + v * kLanes<T>;
      store(result, c.update == Update::Add ? load(result) + sum : sum);
    }
  }
}

// Runs tiles of Rows x Vectors while they fit, and hands what is left to smaller ones.
template <int Rows, int Vectors, bool Pairs, class T>
__attribute__((noinline)) void panel(int64_t rows, int64_t vectors, int64_t depth, LeftMatrix<T> a,
                                     RightMatrix<T> b, ResultMatrix<T> c) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return panel<Rows, Vectors - 1, Pairs>(rows, vectors, depth, a, b, c);
  }
  for (; rows >= Rows; rows -= Rows, a.data += Rows * a.row_stride, c.data += Rows * c.row_stride) {
    register_tile<Rows, Vectors, Pairs>(depth, a, b, c);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) panel<Rows - 1, Vectors, Pairs>(rows, vectors, depth, a, b, c);
  }
}

template <bool Pairs, class T>
void all_panels(int64_t rows, int64_t columns, int64_t depth, LeftMatrix<T> a, RightMatrix<T> b,
                ResultMatrix<T> c) {
  for (; columns > 0; columns -= kPanel<T>, b.data += b.panel_stride, c.data += kPanel<T>) {
    panel<kTileRows, kTileVectors, Pairs>(rows, ceil_div(columns, kLanes<T>), depth, a, b, c);
  }
}

}  // namespace

template <class T>
void gemm(int64_t rows, int64_t columns, int64_t depth, LeftMatrix<T> a, RightMatrix<T> b,
          ResultMatrix<T> c) {
  all_panels<false>(rows, columns, depth, a, b, c);
}

bool multiplies_pairs([[maybe_unused]] Dtype dtype) {
#ifdef __AVX512F__  // only on AMD's processors has the instruction been seen to pay
  return dtype == Dtype::BFloat16 && __builtin_cpu_is("amd") &&
         __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void gemm_of_pairs(int64_t rows, int64_t columns, int64_t depth, LeftMatrix<float> a,
                   RightMatrix<float> b, ResultMatrix<float> c) {
  all_panels<kVectorBytes == 64>(rows, columns, depth, a, b, c);
}

template void gemm(int64_t, int64_t, int64_t, LeftMatrix<float>, RightMatrix<float>,
                   ResultMatrix<float>);
template void gemm(int64_t, int64_t, int64_t, LeftMatrix<double>, RightMatrix<double>,
                   ResultMatrix<double>);

}  // namespace tx::cpu
