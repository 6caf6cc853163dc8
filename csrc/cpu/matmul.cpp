// Each thread takes a box of the rows, columns and depth. It packs a block of b that fits the
// second-level cache, and passes all its rows of a by it. Boxes that split the depth are added in
// order.
#include "matmul.h"

#include <vector>

#include "cpu/panel.h"

namespace tx::cpu {
namespace {

constexpr int64_t kBlockRows = 96, kBlockDepth = 512, kBlockBytes = 256 << 10;

// Some rows of a as the left side of gemm: in place where they are dense, or else copied.
template <class T>
class LeftBlock {
 public:
  LeftBlock(const Strided& a)
      : pairs_(multiplies_pairs(a.dtype)),
        transposed_(a.column_stride != 1 && (pairs_ || (a.row_stride == 1 && a.rows > 4))),
        copy_(transposed_         ? std::min(a.columns, kBlockDepth)
              : is_dense<T>(a[0]) ? 0
                                  : kBlockRows,
              transposed_ ? kBlockRows : std::min(a.columns, kBlockDepth)) {}

  LeftMatrix<T> of(const Strided& block) const {
    if (is_dense<T>(block[0]))
      return LeftMatrix<T>::of(reinterpret_cast<const T*>(block.data), block.row_stride);
    const Strided source = transposed_ ? block.transposed() : block;
    if constexpr (std::is_same_v<T, float>) {
      pairs_ ? copy_pairs(source) : copy(source);
    } else {
      copy(source);
    }
    return transposed_ ? copy_.transposed(0, 0) : copy_.left(0);
  }

 private:
  void copy(const Strided& source) const {
    for (int64_t row = 0; row < source.rows; ++row) {
      const Row from = source[row];
      const char* const ahead = source[row + 16].data;
      T* const to = copy_[row];
      for_each_vector<T>(source.columns, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
        __builtin_prefetch(ahead + i * size_of(from.dtype));
        store(to + i, load_as<T>(from, i, extent));
      });
    }
  }

  void copy_pairs(const Strided& source) const {
    if (transposed_) return pair_rows(source, copy_[0], copy_[1] - copy_[0]);
    for (int64_t row = 0; row < source.rows; ++row) {
      for_each_pair_vector(source.columns, [&](int64_t i, auto load_pairs) TX_INLINE_LAMBDA {
        store(copy_[row] + i, load_pairs(source[row]));
      });
    }
  }

  const bool pairs_, transposed_;
  const Matrix<T> copy_;
};

// Rows of c need room for whole vectors. `bias` is added to each, unless it is null.
template <class T>
void multiply_box(const Strided& a, const Strided& b, ResultMatrix<T> c, const T* bias) {
  const FlushDenormals flush;
  // Every use of a transposed a copies it, so it gets shallow blocks and all the columns it can.
  const int64_t deepest = kBlockDepth * (1 + multiplies_pairs(a.dtype));
  const int64_t depth = std::min(a.columns, a.column_stride == 1 ? deepest : deepest / 4);
  const int64_t room = Panel<T>::room_for(depth, b.dtype);
  std::vector<Panel<T>> panels(
      std::min(ceil_div(b.columns, kPanel<T>), ceil_div(kBlockBytes / sizeof(T), room)));
  const Buffer<T> packed(panels.size() * room);
  const LeftBlock<T> left(a);
  // A shallow product is bound by writing c, which is fastest a few whole rows at a time.
  const int64_t block_rows = std::min(round_up(depth, kTileRows), kBlockRows);
  for (int64_t column = 0; column < b.columns; column += panels.size() * kPanel<T>) {
    const int64_t count = std::min<int64_t>(panels.size(), ceil_div(b.columns - column, kPanel<T>));
    for (int64_t k = 0; k < a.columns; k += depth) {
      for (int64_t i = 0; i < count; ++i) {
        panels[i] = {b.some_rows(k, depth).some_columns(column + i * kPanel<T>, kPanel<T>), a.rows,
                     packed + i * room};
      }
      for (int64_t row = 0; row < a.rows; row += block_rows) {
        const Strided block = a.some_rows(row, block_rows).some_columns(k, depth);
        const LeftMatrix<T> rows = left.of(block);
        for (int64_t i = 0; i < count; ++i) {
          T* const corner = c.data + row * c.row_stride + column + i * kPanel<T>;
          const Update update = k ? Update::Add : Update::Assign;
          panels[i].multiply(block.rows, rows, {corner, c.row_stride, update});
          if (!bias || k + depth < a.columns) continue;
          const int64_t first = column + i * kPanel<T>;
          const int64_t width = std::min<int64_t>(kPanel<T>, b.columns - first);
          for (int64_t r = 0; r < block.rows; ++r)
            add_row(bias + first, width, corner + r * c.row_stride);
        }
      }
    }
  }
}

// A length in parts that are multiples of `unit`.
struct Cut {
  int64_t size, unit, parts = 1;

  int64_t each() const { return round_up(ceil_div(size, parts), unit); }
  int64_t count() const { return ceil_div(size, each()); }
};

template <class T>
void multiply(const Strided& a, const Strided& b, const Strided& c, const Row& bias_row) {
  const Buffer<T> bias_buffer(bias_row.data && !is_dense<T>(bias_row) ? c.columns : 0);
  const T* const bias = bias_row.data ? read<T>(bias_row, c.columns, bias_buffer) : nullptr;
  // A product with few rows costs as much as reading b.
  const int64_t workers = threads_for((c.rows + 8.0) * c.columns * a.columns, 1 << 19);
  Cut rows{c.rows, kTileRows}, columns{c.columns, kPanel<T>}, depth{a.columns, 64};
  for (int64_t left = workers, factor = 2; left > 1;) {
    for (; left % factor; ++factor) {
    }
    // Cutting the depth costs a copy of the result.
    Cut& longest = depth.each() > 4 * std::max(rows.each(), columns.each()) ? depth
                   : rows.each() > columns.each()                           ? rows
                                                                            : columns;
    longest.parts *= factor, left /= factor;
  }

  const int64_t boxes = rows.count() * columns.count();
  const bool in_place = is_dense<T>(c[0]) && c.columns % kLanes<T> == 0;
  const Matrix<T> staged((depth.count() - in_place) * c.rows, c.columns);
  const auto sums = [&](int64_t part, int64_t row, int64_t column) -> ResultMatrix<T> {
    if (part > 0 || !in_place) return staged.assigned((part - in_place) * c.rows + row, column);
    return {reinterpret_cast<T*>(c[row].data) + column, c.row_stride};
  };
  run_workers(boxes * depth.count(), [&](int64_t task) {
    const int64_t part = task / boxes, row = task % rows.count() * rows.each();
    const int64_t column = task % boxes / rows.count() * columns.each(), k = part * depth.each();
    multiply_box(a.some_rows(row, rows.each()).some_columns(k, depth.each()),
                 b.some_rows(k, depth.each()).some_columns(column, columns.each()),
                 sums(part, row, column), bias && part == 0 ? bias + column : nullptr);
  });
  if (in_place && depth.count() == 1) return;
  share_rows(row_workers(c.rows, c.columns * depth.count()), c.rows,
             [&](int64_t, int64_t begin, int64_t end) {
               for (int64_t row = begin; row < end; ++row) {
                 for (int64_t part = 1; part < depth.count(); ++part)
                   add_row(sums(part, row, 0).data, c.columns, sums(0, row, 0).data);
                 write(c[row], c.columns, sums(0, row, 0).data);
               }
             });
}

}  // namespace
}  // namespace tx::cpu

void tx::matmul(const Strided& a, const Strided& b, const Strided& c, char* bias) {
  with_compute_type(c.dtype, [&]<class T>(T) { cpu::multiply<T>(a, b, c, {bias, 1, c.dtype}); });
}
