// Each tile of the input's gradient belongs to one thread, which adds up its copies run by run.
#include <vector>

#include "cpu/elements.h"
#include "cpu/pad_tile.h"

namespace tx::cpu {
namespace {

template <class T>
TX_INLINE void add_run(const TileRun& run, Row tile, T* sums) {
  Row from{tile.from(run.padded).data, run.padded_step, tile.dtype};
  T* to = sums + run.plain;
  if (run.length < 4 || (run.plain_step != 1 && run.length < kLanes<T>)) {
    for (int64_t i = 0; i < run.length; ++i) to[i * run.plain_step] += scalar_as<T>(from, i);
  } else if (run.plain_step == 0) {
    *to += sum_over<T>(run.length,
                       [&](int64_t i, auto extent) { return load_as<T>(from, i, extent); });
  } else {
    if (run.plain_step < 0) {
      from = {from.from(run.length - 1).data, -from.step, from.dtype};
      to -= run.length - 1;
    }
    for_each_vector<T>(run.length, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      __builtin_prefetch(from.from(i).data + 4096);
      store(to + i, load(to + i, extent) + load_as<T>(from, i, extent), extent);
    });
  }
}

template <class T>
void add_copies(const PadParams& p, const PadTile& tile, int64_t begin, int64_t end) {
  std::vector<TileRun> runs;
  if (tile.small()) {
    tile.for_each_run(tile.all(kPlain), tile.all(kPadded),
                      [&](TileRun run) { runs.push_back(run); });
    // A narrow store just before a wide load of the same memory would stall it.
    std::ranges::stable_sort(runs, std::greater{}, &TileRun::length);
  }
  const int64_t pieces = tile.pieces(kPlain), size = tile.elements(kPlain);
  alignas(64) T buffer[PadTile::kMaxElements];
  for (int64_t task = begin; task < end; ++task) {
    const int64_t row = task / pieces;
    const Range piece = tile.piece(task % pieces, kPlain), range = tile.elements(piece, kPlain);
    const Row result = Row{p.plain, 1, p.dtype}.from(row * size + range.begin);
    T* const sums = destination(result, buffer);
    std::fill_n(sums, range.end - range.begin, T{0});
    p.for_each_copy_of_row(tile.axes(), row, [&](int64_t offset) {
      const Row copy = Row{p.padded, 1, p.dtype}.from(offset);
      for (const TileRun& run : runs) add_run(run, copy, sums);
      if (tile.small()) return;
      tile.for_each_run(piece, tile.all(kPadded), [&](TileRun run) {
        run.plain -= range.begin;
        add_run(run, copy, sums);
      });
    });
    write(result, range.end - range.begin, sums);
  }
}

}  // namespace
}  // namespace tx::cpu

void tx::pad_backward(const PadParams& p, const Device&) {
  using namespace cpu;
  const PadTile tile(p, 1024);
  const int64_t tasks = p.rows(tile.axes(), kPlain) * tile.pieces(kPlain);
  const int64_t work = std::max(p.rows(0, kPlain), p.rows(0, kPadded));
  with_compute_type(p.dtype, [&]<class T>(T) {
    share_rows(row_workers(tasks, work / tasks), tasks,
               [&](int64_t, int64_t begin, int64_t end) { add_copies<T>(p, tile, begin, end); });
  });
}
