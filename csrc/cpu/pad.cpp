// Forward sorts a tile's runs by direction and length, so that each kind is replayed by a loop of
// fixed-size moves with no branch in it. Threads take even shares of the padded tensor.
#include <vector>

#include "cpu/pad_tile.h"

namespace tx::cpu {
namespace {

template <class Word>
class Moves {
 public:
  Moves(const PadTile& tile, Word value) : tile_(tile), value_(value) {}

  void plan(Span piece) {
    runs_.clear(), groups_.clear();
    tile_.for_each_run(tile_.all(kPlain), piece, [&](TileRun run) { runs_.push_back(run); });
    // The longest first, so that memory is first touched in order.
    const auto kind = [](const TileRun& run) {
      return std::tuple(-int(std::bit_floor(uint64_t(std::min(run.length, kWidest)))),
                        run.plain_step, run.plain == kFill);
    };
    std::ranges::sort(runs_, {},
                      [&](const TileRun& run) { return std::pair(kind(run), run.padded); });
    for (TileRun& run : runs_) {
      if (groups_.empty() || kind(run) != kind(*groups_.back().begin)) {
        groups_.push_back({mover(run), &run, nullptr, run.plain == kFill});
      }
      groups_.back().end = &run + 1;
    }
  }

  void replay(const Word* from, Word* to) const {
    for (const Group& group : groups_) {
      group.move(group.begin, group.end, group.fills ? &value_ - kFill : from, to);
    }
  }

 private:
  static constexpr int64_t kWidest = kVectorBytes / sizeof(Word);
  using Mover = void (*)(const TileRun*, const TileRun*, const Word*, Word*);
  struct Group {
    Mover move;
    const TileRun *begin, *end;
    bool fills;
  };

  template <int Step, int Count>
  static TX_INLINE void move(const Word* from, Word* to) {
    if constexpr (Step == 1 || Count == 1) {
      std::memcpy(to, from, Count * sizeof(Word));
    } else if constexpr (!std::is_integral_v<Word>) {
      for (int i = 0; i < Count; ++i) to[i] = from[i * Step];
    } else if constexpr (Step == 0) {
      store(to, Vec<Word, Count>{} + *from);
    } else {
      const auto forwards = load<Word, Count>(from - (Count - 1));
      store(to, shuffle<[](int i) { return Count - 1 - i; }>(forwards, forwards));
    }
  }

  // Each run has at least Count elements, and fewer than twice that unless Count is the widest.
  template <int Step, int Count>
  static void move_runs(const TileRun* run, const TileRun* end, const Word* plain, Word* padded) {
    for (; run != end; ++run) {
      const Word* const from = plain + run->plain;
      Word* const to = padded + run->padded;
      const int64_t last = run->length - Count;
      move<Step, Count>(from, to);
      if constexpr (Count == kWidest) {
        // Aligned stores are the faster, and the first and last moves cover the ends.
        const int64_t aligned = Count - uintptr_t(to) / sizeof(Word) % Count;
        for (int64_t i = aligned; i < last; i += Count) move<Step, Count>(from + i * Step, to + i);
      }
      if (Count > 1 || kWidest == 1) move<Step, Count>(from + last * Step, to + last);
    }
  }

  static void gather_runs(const TileRun* run, const TileRun* end, const Word* plain, Word* padded) {
    for (; run != end; ++run) {
      const TileRun r = *run;
      for (int64_t i = 0; i < r.length; ++i)
        padded[r.padded + i] = plain[r.plain + i * r.plain_step];
    }
  }

  template <int Count = kWidest>
  static Mover mover(const TileRun& run) {
    if constexpr (Count > 1) {
      if (run.length < Count) return mover<Count / 2>(run);
    }
    if (run.plain_step == 1) return move_runs<1, Count>;
    if (run.plain_step == 0) return move_runs<0, Count>;
    return run.plain_step == -1 ? move_runs<-1, Count> : gather_runs;
  }

  const PadTile& tile_;
  const Word value_;
  std::vector<TileRun> runs_;
  std::vector<Group> groups_;
};

template <class Word>
void pad_words(const PadParams& p) {
  const PadTile tile(p);
  const int64_t pieces = tile.pieces(kPadded), size = tile.elements(kPadded);
  const int64_t tasks = p.rows(tile.axes(), kPadded) * pieces;
  const PadAxis next =
      tile.axes() < p.count ? p.axes[tile.axes()] : PadAxis{p.axes[0].mode, 1, 1, 0, 0, 0, 1, 0};
  Word value{};
  if (p.value) std::memcpy(&value, p.value, sizeof value);
  const int64_t workers = row_workers(tasks, size / pieces * sizeof(Word) / 8);
  share_rows(workers, tasks, [&](int64_t, int64_t begin, int64_t end) {
    Moves<Word> moves(tile, value);
    int64_t row = begin / pieces, piece = begin % pieces, planned = -1;
    int64_t position = row % next.padded_size,
            outer = p.source_of_row(tile.axes() + 1, row / next.padded_size);
    for (int64_t task = begin; task < end; ++task) {
      Word* const to = reinterpret_cast<Word*>(p.padded) + row * size;
      const int64_t source = next.run_at(position).source;
      if (outer == kFill || source == kFill) {
        const Span span = tile.elements(tile.piece(piece, kPadded), kPadded);
        std::fill(to + span.begin, to + span.end, value);
      } else {
        if (std::exchange(planned, piece) != piece) moves.plan(tile.piece(piece, kPadded));
        moves.replay(reinterpret_cast<const Word*>(p.plain) + outer + source * next.stride, to);
      }
      if (++piece < pieces) continue;
      piece = 0, ++row;
      if (++position < next.padded_size) continue;
      position = 0, outer = p.source_of_row(tile.axes() + 1, row / next.padded_size);
    }
  });
}

}  // namespace
}  // namespace tx::cpu

void tx::pad_forward(const PadParams& p, const Device&) {
  with_word_type(p.element_bytes, [&]<class Word>(Word) { cpu::pad_words<Word>(p); });
}
