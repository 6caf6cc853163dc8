// Each team takes one row's worth of the flat tensor, and so derives one dropout key.
#include "dropout.h"

#include "cuda/row_team.cuh"

namespace tx::cuda {
namespace {

constexpr int64_t kRowLength = DropoutParams::kRowLength;

template <class T>
__global__ void drop_rows(const __grid_constant__ DropoutParams p,
                          const __grid_constant__ TeamPlan plan) {
  const RowTeam<T, true> team(plan);
  team.with_row([&](int64_t row, int64_t columns) {
    const int64_t first = row * kRowLength, size = clamp(p.size - first, 0, columns);
    Held<T> values;
    team.load(Row{p.input, 1, p.dtype}.from(first), size, values);
    team.drop(p.dropout, row, values);
    team.store(Row{p.output, 1, p.dtype}.from(first), size, values);
  });
}

}  // namespace
}  // namespace tx::cuda

void tx::dropout_forward(const DropoutParams& p, const Device& device) {
  using namespace cuda;
  with_compute_type(p.dtype, [&]<class T>(T) {
    const TeamPlan plan = TeamPlan::of<T>(ceil_div(p.size, kRowLength), kRowLength);
    launch(drop_rows<T>, plan.grid(), device, p, plan);
  });
}
