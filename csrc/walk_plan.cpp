#include "walk_plan.h"

#include <algorithm>

namespace tx {
namespace {

void sort_and_merge(std::vector<Axis>& axes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  // The largest tensor sets the order: the result, unless that is a sum.
  const bool sums = std::ranges::any_of(axes, &Axis::summed);
  std::ranges::sort(axes, {}, [&](const Axis& axis) {
    return sums ? std::max(axis.strides.left, axis.strides.right) : axis.strides.result;
  });
  size_t count = 0;
  for (const Axis& axis : axes) {
    Axis* const last = count ? &axes[count - 1] : nullptr;
    if (last && axis.strides == Offsets{}.plus(last->strides, last->size)) {
      last->size *= axis.size;
    } else {
      axes[count++] = axis;
    }
  }
  axes.resize(count);
}

}  // namespace

Walk plan_walk(const Call& call, std::vector<Axis> axes, Inner inner) {
  Walk walk{
      .inner = {1, {0, 0, inner == Inner::Densest}}, .kept = {.size = 1}, .summed = {.size = 1}};
  if (inner == Inner::First) walk.inner = std::exchange(axes.front(), Axis{1});
  sort_and_merge(axes);

  // On the CPU, strided access along a long axis beats starting a row every few elements.
  const int64_t long_enough = !call.on_host() ? 2 : inner == Inner::Densest ? 4 : 8;
  Axis* chosen = nullptr;
  for (Axis& axis : axes) {
    if (inner == Inner::First || (inner == Inner::DensestSummed && !axis.summed())) continue;
    if (!chosen || (chosen->size < long_enough && axis.size > chosen->size)) chosen = &axis;
  }
  if (chosen) walk.inner = *chosen;

  for (const Axis& axis : axes) {
    if (&axis == chosen) continue;
    Axes& group = axis.summed() ? walk.summed : walk.kept;
    call.require_room_for_axis(group.count);
    group.axes[group.count++] = axis;
    group.size *= axis.size;
  }
  return walk;
}

}  // namespace tx
