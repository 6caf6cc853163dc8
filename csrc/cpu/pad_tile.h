// The inner axes of a padding, as runs of elements. Every tile of a tensor has the same runs, so
// kernels list them once, and short rows then cost no index arithmetic.
#pragma once

#include "cpu/rows.h"
#include "pad.h"

namespace tx::cpu {

// Offsets and steps count elements from the start of a tile.
struct TileRun {
  int64_t plain, padded;  // `plain` may be kFill
  int64_t length;
  int64_t plain_step, padded_step;
};

struct Range {
  int64_t begin, end;
};

class PadTile {
 public:
  static constexpr int64_t kMaxElements = 8192;

  // The tile takes in outer axes until it has more than `enough_bytes`, or the next one is longer
  // than `enough_rows`, and so repays the cost of starting on it.
  PadTile(const PadParams& p, int64_t enough_bytes, int64_t enough_rows = kMaxElements) : p_(p) {
    // Runs pass through a few unpadded channels, as in a channels-last image.
    const PadAxis &inner = p.axes[0], &next = p.axes[1];
    if (p.count > 1 && inner.unpadded() && inner.size <= 256 && inner.stride == 1 &&
        inner.padded_stride == 1 && next.stride == inner.size && next.padded_stride == inner.size) {
      first_ = 1, block_ = inner.size;
    }
    const auto extent = [&](int i) { return std::max(p.axes[i].size, p.axes[i].padded_size); };
    int64_t elements = block_ * extent(first_);
    for (axes_ = first_ + 1; axes_ < p.count; elements *= extent(axes_++)) {
      const bool reused = p.rows(axes_ + 1, kPadded) >= 4;
      if (!reused || elements * p.element_bytes > enough_bytes || extent(axes_) > enough_rows ||
          elements * extent(axes_) > kMaxElements)
        break;
    }
    small_ = elements <= kMaxElements;
  }

  int axes() const { return axes_; }
  bool small() const { return small_; }

  // A tile that is not small is one axis, which is taken in pieces. `size` picks a side.
  int64_t pieces(PadSide size) const {
    return std::max<int64_t>(ceil_div(along().*size, piece_size()), 1);
  }
  Range piece(int64_t index, PadSide size) const {
    return {index * piece_size(), std::min((index + 1) * piece_size(), along().*size)};
  }
  Range all(PadSide size) const { return {0, along().*size}; }

  // In a contiguous tensor, the elements of a whole tile, and where a piece lies in it.
  int64_t elements(PadSide size) const {
    int64_t product = 1;
    for (int i = 0; i < axes_; ++i) product *= p_.axes[i].*size;
    return product;
  }
  Range elements(Range piece, PadSide size) const {
    return small_ ? Range{0, elements(size)} : Range{piece.begin * block_, piece.end * block_};
  }

  // Calls emit(run) on what goes from these plain positions to these padded ones.
  template <class Emit>
  void for_each_run(Range plain, Range padded, Emit emit) const {
    visit(axes_ - 1, 0, 0, plain, padded, emit);
  }

 private:
  const PadAxis& along() const { return p_.axes[first_]; }
  int64_t piece_size() const { return kMaxElements / block_; }

  template <class Emit>
  void visit(int index, int64_t from, int64_t to, Range plain, Range padded, Emit& emit) const {
    const PadAxis& axis = p_.axes[index];
    if (index > first_) {
      for (int64_t i = 0; i < axis.padded_size; ++i, to += axis.padded_stride) {
        const int64_t source = axis.run_at(i).source;
        source == kFill ? emit(TileRun{kFill, to, axis.padded_stride, 0, 1})
                        : visit(index - 1, from + source * axis.stride, to, plain, padded, emit);
      }
      return;
    }
    for (int64_t i = padded.begin; i < padded.end;) {
      Run run = axis.run_at(i);
      run.length = std::min(run.length, padded.end - i);
      if (run.source == kFill) {
        emit(TileRun{kFill, to + i * block_, run.length * block_, 0, 1});
      } else {
        emit_part(run, within(run, plain), from, to + i * axis.padded_stride, emit);
      }
      i += run.length;
    }
  }

  // The part of a run whose sources lie in the span.
  static Range within(Run run, Range sources) {
    if (run.step == 0) {
      return {0, run.source >= sources.begin && run.source < sources.end ? run.length : 0};
    }
    const Range part = run.step > 0
                           ? Range{sources.begin - run.source, sources.end - run.source}
                           : Range{run.source - sources.end + 1, run.source - sources.begin + 1};
    return {std::max<int64_t>(part.begin, 0), std::min(part.end, run.length)};
  }

  template <class Emit>
  void emit_part(Run run, Range part, int64_t from, int64_t to, Emit& emit) const {
    if (part.begin >= part.end) return;
    const int64_t step = run.step * along().stride, padded_step = along().padded_stride;
    const int64_t length = part.end - part.begin;
    from += run.source * along().stride + part.begin * step, to += part.begin * padded_step;
    if (block_ == 1) return emit(TileRun{from, to, length, step, padded_step});
    if (run.step == 1) return emit(TileRun{from, to, length * block_, 1, 1});
    for (int64_t i = 0; i < length; ++i)
      emit(TileRun{from + i * step, to + i * block_, block_, 1, 1});
  }

  const PadParams& p_;
  int first_ = 0, axes_;  // runs go along axis first_, and the tile ends before axis axes_
  int64_t block_ = 1;
  bool small_;
};

}  // namespace tx::cpu
