// Forward groups a tile's runs by direction and length, so that each kind is replayed by a loop of
// fixed-size moves with no branch in it. Threads take even shares of the padded tensor.
#include <span>
#include <vector>

#include "cpu/pad_tile.h"

namespace tx::cpu {
namespace {

template <class Word>
class Moves {
 public:
  struct Tiles {
    const Word* plain;
    Word* padded;
    int64_t count, plain_stride, padded_stride;
  };

  // Tiles of a few vectors are filled whole, in fewer stores than their edges would take.
  Moves(const PadTile& tile, Word value)
      : tile_(tile), value_(value), tiny_(tile.elements(kPadded) * sizeof(Word) <= 256) {}

  void plan(Range piece) {
    for (Group& group : groups_) group.runs.clear();
    tile_.for_each_run(tile_.all(kPlain), piece, [&](TileRun run) {
      if (tiny_ && run.plain == kFill) return void(fills_whole_ = true);
      const Group kind{mover(run), run.plain == kFill, run.length};
      auto group = std::ranges::find_if(groups_, [&](const Group& other) {
        return other.move == kind.move && other.fills == kind.fills;
      });
      if (group == groups_.end()) group = groups_.insert(group, kind);
      group->runs.push_back(run);
    });
    // The longest first, so that memory is first touched in order.
    std::ranges::sort(groups_, std::greater{}, &Group::length);
  }

  void replay(Tiles tiles) const {
    if (fills_whole_) std::fill_n(tiles.padded, tiles.count * tiles.padded_stride, value_);
    const Tiles constants{&value_ - kFill, tiles.padded, tiles.count, 0, tiles.padded_stride};
    for (const Group& group : groups_) group.move(group.runs, group.fills ? constants : tiles);
  }

 private:
  static constexpr int64_t kWidest = kVectorBytes / sizeof(Word);
  using Mover = void (*)(std::span<const TileRun>, const Tiles&);
  struct Group {
    Mover move;
    bool fills;
    int64_t length;  // of its first run
    std::vector<TileRun> runs;
  };

  template <int Step, int Count>
  static TX_INLINE void move(const Word* from, Word* to) {
    if constexpr (Count == 1 || !std::is_integral_v<Word>) {
      for (int i = 0; i < Count; ++i) to[i] = from[i * Step];
    } else if constexpr (Step == 1) {
      store(to, load<Word, Count>(from));
    } else if constexpr (Step == 0) {
      store(to, Vec<Word, Count>{} + *from);
    } else {
      const auto forwards = load<Word, Count>(from - (Count - 1));
      store(to, shuffle<[](int i) { return Count - 1 - i; }>(forwards, forwards));
    }
  }

  template <class Body>
  static TX_INLINE void for_each_run(std::span<const TileRun> runs, const Tiles tiles, Body body) {
    for (const TileRun& run : runs) {
      const Word* from = tiles.plain + run.plain;
      Word* to = tiles.padded + run.padded;
      const int64_t length = run.length, step = run.plain_step;
      for (int64_t i = 0; i < tiles.count;
           ++i, from += tiles.plain_stride, to += tiles.padded_stride) {
        body(from, to, length, step);
      }
    }
  }

  // Each run has at least Count elements, and at most twice that unless it is Long.
  template <int Step, int Count, bool Long>
  static void move_runs(std::span<const TileRun> runs, const Tiles& tiles) {
    for_each_run(
        runs, tiles, [](const Word* from, Word* to, int64_t length, int64_t) TX_INLINE_LAMBDA {
          const auto move_at = [&](int64_t i) TX_INLINE_LAMBDA {
            if constexpr (Long) {
              constexpr int64_t kAhead =
                  4096 / sizeof(Word);  // or memory would idle during the edges
              if (Step == 1) __builtin_prefetch(from + i + kAhead);
              __builtin_prefetch(to + i + kAhead, 1);
            }
            move<Step, Count>(from + i * Step, to + i);
          };
          const int64_t last = length - Count;
          move_at(0);
          if constexpr (Long) {
            // Aligned stores are the faster, and the first and last moves cover the ends.
            for (int64_t i = Count - uintptr_t(to) / sizeof(Word) % Count; i < last; i += Count)
              move_at(i);
          }
          if (last > 0) move_at(last);
        });
  }

  // The C library can write long runs without first reading their cache lines.
  static void copy_runs(std::span<const TileRun> runs, const Tiles& tiles) {
    for_each_run(runs, tiles, [](const Word* from, Word* to, int64_t length, int64_t) {
      std::copy_n(from, length, to);
    });
  }

  static void gather_runs(std::span<const TileRun> runs, const Tiles& tiles) {
    for_each_run(runs, tiles, [](const Word* from, Word* to, int64_t length, int64_t step) {
      for (int64_t i = 0; i < length; ++i) to[i] = from[i * step];
    });
  }

  template <int Count = kWidest, bool Long = true>
  static Mover mover(const TileRun& run) {
    if constexpr (Long) {
      if (run.length <= 2 * Count) return mover<Count, false>(run);
    } else if constexpr (Count > 1) {
      if (run.length < Count) return mover<Count / 2, false>(run);
    }
    if (run.plain_step == 1)
      return run.length * sizeof(Word) > 2048 ? copy_runs : move_runs<1, Count, Long>;
    if (run.plain_step == 0) return move_runs<0, Count, Long>;
    return run.plain_step == -1 ? move_runs<-1, Count, Long> : gather_runs;
  }

  const PadTile& tile_;
  const Word value_;
  const bool tiny_;
  bool fills_whole_ = false;
  std::vector<Group> groups_;
};

template <class Word>
void pad_words(const PadParams& p) {
  const PadTile tile(p, 64, 48);
  const int64_t pieces = tile.pieces(kPadded), size = tile.elements(kPadded);
  const int64_t tasks = p.rows(tile.axes(), kPadded) * pieces;
  const PadAxis next =
      tile.axes() < p.count ? p.axes[tile.axes()] : PadAxis{p.axes[0].mode, 1, 1, 0, 0, 0, 1, 0};
  const int64_t batch =
      pieces > 1 ? 1 : ceil_div(4096, size * sizeof(Word));  // tiles in one replay
  Word value{};
  if (p.value) std::memcpy(&value, p.value, sizeof value);
  const int64_t workers = row_workers(tasks, size / pieces * sizeof(Word) / 8);
  share_rows(workers, tasks, [&](int64_t, int64_t begin, int64_t end) {
    Moves<Word> moves(tile, value);
    int64_t row = begin / pieces, piece = begin % pieces, planned = -1;
    int64_t position = row % next.padded_size,
            outer = p.source_of_row(tile.axes() + 1, row / next.padded_size);
    for (int64_t task = begin, count; task < end; task += count) {
      Word* const to = reinterpret_cast<Word*>(p.padded) + row * size;
      const Run run = next.run_at(position);
      count = std::min({batch, run.length, next.padded_size - position, end - task});
      if (outer == kFill || run.source == kFill) {
        const Range range = tile.elements(tile.piece(piece, kPadded), kPadded);
        std::fill(to + range.begin, to + (count - 1) * size + range.end, value);
      } else {
        if (std::exchange(planned, piece) != piece) moves.plan(tile.piece(piece, kPadded));
        const Word* const from =
            reinterpret_cast<const Word*>(p.plain) + outer + run.source * next.stride;
        moves.replay({from, to, count, run.step * next.stride, size});
      }
      if (++piece < pieces) continue;
      piece = 0, row += count, position += count;
      if (position < next.padded_size) continue;
      position = 0, outer = p.source_of_row(tile.axes() + 1, row / next.padded_size);
    }
  });
}

}  // namespace
}  // namespace tx::cpu

void tx::pad_forward(const PadParams& p, const Device&) {
  with_word_type(p.element_bytes, [&]<class Word>(Word) { cpu::pad_words<Word>(p); });
}
