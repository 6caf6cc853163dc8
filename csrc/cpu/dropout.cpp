// Threads take even shares of the flat tensor, and multiply it by factors made one row at a time.
#include "dropout.h"

#include "cpu/dropout_row.h"

namespace tx::cpu {
namespace {

constexpr int64_t kRowLength = DropoutParams::kRowLength;

template <class T>
void drop_rows(const DropoutParams& p, int64_t begin, int64_t end) {
  const DropoutRow<T> dropout(p.dropout, kRowLength);
  T buffer[kRowLength];
  for (int64_t row = begin; row < end; ++row) {
    const int64_t first = row * kRowLength, size = std::min(kRowLength, p.size - first);
    const Row output = Row{p.output, 1, p.dtype}.from(first);
    const T* x = read(Row{p.input, 1, p.dtype}.from(first), size, buffer);
    T* y = destination(output, buffer);
    const auto factors = dropout.draw(p.dropout.key(row), 0, size);
    for_each_vector<T>(size, [&](int64_t i, auto extent) {
      store(y + i, load(x + i, extent) * factors(i), extent);
    });
    write(output, size, y);
  }
}

}  // namespace
}  // namespace tx::cpu

void tx::dropout_forward(const DropoutParams& p, const Device&) {
  using namespace cpu;
  const int64_t rows = ceil_div(p.size, kRowLength);
  with_compute_type(p.dtype, [&]<class T>(T) {
    share_rows(row_workers(rows, kRowLength), rows,
               [&](int64_t, int64_t begin, int64_t end) { drop_rows<T>(p, begin, end); });
  });
}
