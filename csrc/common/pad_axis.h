// Where each position of a padded axis comes from, and where each plain position goes.
#pragma once

#include "common/base.h"

namespace tx {

enum class PadMode : int { Constant, Reflect, Replicate, Circular, Symmetric };

constexpr int64_t kFill = -1;  // the source of a constant

// Padded positions whose sources are source, source + step, ...
struct Run {
  int64_t source, length;
  int step;  // 1, 0 or -1
};

// The padded positions that hold one plain position: two progressions with the same step.
struct Copies {
  int64_t count, first_count;
  int64_t first, second, step;

  TX_SHARED int64_t operator[](int64_t i) const {
    return i < first_count ? first + i * step : second + (i - first_count) * step;
  }
};

struct PadAxis {
  PadMode mode;
  int64_t size, padded_size;
  int64_t stride, padded_stride;
  // The plain positions that are repeated, and where the first lies in the padded axis. They are
  // all of them, except that Circular crops first.
  int64_t start, length, origin;

  TX_SHARED bool unpadded() const { return origin == 0 && length == size && padded_size == size; }

  // The run may reach past the axis's end.
  TX_SHARED Run run_at(int64_t position) const {
    const int64_t k = position - origin;
    if (k >= 0 && k < length) return {start + k, length - k, 1};
    const int64_t flat = k < 0 ? -k : padded_size;
    if (mode == PadMode::Constant) return {kFill, flat, 0};
    if (repeats_ends()) return {k < 0 ? start : start + length - 1, flat, 0};
    const int64_t phase = wrap(k);
    if (phase < length) return {start + phase, length - phase, 1};
    return {start + mirror() - phase, period() - phase, -1};
  }

  // Whether these plain positions surely have one copy each, in their own place. No mode repeats
  // more than one position beyond a width's worth at either end.
  TX_SHARED bool copied_once(int64_t begin, int64_t end) const {
    const int64_t after = padded_size - origin - length;
    const auto margin = [](int64_t width) { return width > 0 ? width + 1 : -width; };
    const bool wraps = mode == PadMode::Circular;
    return begin >= start + margin(wraps ? after : origin) &&
           end <= start + length - margin(wraps ? origin : after) && origin < length &&
           after < length;
  }

  TX_SHARED Copies copies_of(int64_t position) const {
    const int64_t k = position - start;
    if (k < 0 || k >= length) return {};
    if (repeats_ends()) {
      const int64_t begin = k == 0 ? 0 : clamp(origin + k, 0, padded_size);
      const int64_t end = k == length - 1 ? padded_size : clamp(origin + k + 1, 0, padded_size);
      return {end - begin, end - begin, begin, 0, 1};
    }
    const int64_t first = wrap(origin + k), count = periods_from(first);
    const bool on_mirror = mode == PadMode::Reflect && (k == 0 || k == length - 1);
    if (mode == PadMode::Circular || on_mirror) return {count, count, first, 0, period()};
    const int64_t second = wrap(origin + mirror() - k);
    return {count + periods_from(second), count, first, second, period()};
  }

 private:
  TX_SHARED bool repeats_ends() const { return mode == PadMode::Replicate || length == 1; }
  TX_SHARED int64_t period() const {
    return mode == PadMode::Circular ? length : 2 * length - 2 * (mode == PadMode::Reflect);
  }
  // A phase past `length` has the source mirror() - phase.
  TX_SHARED int64_t mirror() const { return period() - (mode == PadMode::Symmetric); }

  // Both divide only where the padding is wider than a period.
  TX_SHARED int64_t wrap(int64_t k) const {
    if (k < -period() || k >= 2 * period()) k %= period();
    return k < 0 ? k + period() : k >= period() ? k - period() : k;
  }
  TX_SHARED int64_t periods_from(int64_t position) const {
    const int64_t room = padded_size - position;
    return room <= 0 ? 0 : room <= period() ? 1 : ceil_div(room, period());
  }
};

// Picks the size of one tensor or the other.
using PadSide = int64_t PadAxis::*;
constexpr PadSide kPlain = &PadAxis::size, kPadded = &PadAxis::padded_size;

}  // namespace tx
