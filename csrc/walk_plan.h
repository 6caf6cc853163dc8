// Orders and merges the axes of a call, so that kernels see few and long ones.
#pragma once

#include "binding.h"
#include "common/walk.h"

namespace tx {

enum class Inner {
  Densest,
  DensestSummed,
  First,  // the first axis given, unmerged
};

// No axis may be empty.
Walk plan_walk(const Call& call, std::vector<Axis> axes, Inner inner);

}  // namespace tx
