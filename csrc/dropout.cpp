#include "dropout.h"

#include "binding.h"

namespace tx::binding {
namespace {

Tensor dropout(Tensor x, Tensor seed, double p) {
  Call call("dropout", x);
  const Dtype dtype = call.floating("x", x);
  const DropoutRule rule = call.dropout(seed, p);
  call.require(bool(rule), "the kernel needs a probability above 0, got ", p);
  const Tensor output = call.empty(x.sizes(), dtype);
  if (x.numel() == 0) return output;
  dropout_forward({x.numel(), dtype, call.contiguous(x), data_of(output), rule}, call.device());
  return output;
}

}  // namespace
}  // namespace tx::binding

TX_REGISTER(dropout, "(Tensor x, Tensor seed, float p) -> Tensor")
