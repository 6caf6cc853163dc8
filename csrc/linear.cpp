// x w^T + bias on our own CPU product. ops/linear.py says where that beats torch's.
#ifndef USE_CUDA
#include "binding.h"
#include "matmul.h"

namespace tx::binding {
namespace {

// The rows of a tensor of any rank. A product's rounding depends on its operands' layout.
Strided dense_rows(Call& call, const Tensor& tensor) {
  const int64_t columns = tensor.size(-1);
  return {call.contiguous(tensor), dtype_of(tensor), tensor.numel() / columns, columns, columns, 1};
}

// Checks the operands, and gives the output's shape.
std::vector<int64_t> output_sizes(const Call& call, const Tensor& x, const Tensor& weight) {
  call.require(x.dim() >= 1 && weight.dim() == 2 && weight.numel() > 0,
               "needs x of shape (..., in) and a weight of shape (out, in) that is not empty, got ",
               shape(x), " and ", shape(weight));
  call.require_like("weight", weight, {weight.size(0), x.size(-1)}, call.floating("x", x));
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = weight.size(0);
  return sizes;
}

Tensor linear(Tensor x, Tensor weight, OptionalTensor bias) {
  Call call("linear", x);
  const Tensor output = call.empty(output_sizes(call, x, weight), call.floating("x", x));
  if (bias) call.require_like("bias", *bias, {weight.size(0)}, dtype_of(x));
  if (output.numel() == 0) return output;
  matmul(dense_rows(call, x), dense_rows(call, weight).transposed(), dense_rows(call, output),
         bias ? call.contiguous(*bias) : nullptr);
  return output;
}

// Gives the gradients of x and of the weight, or an empty tensor for one that is not wanted.
std::tuple<Tensor, Tensor> linear_backward(Tensor grad, Tensor x, Tensor weight, bool of_x,
                                           bool of_weight) {
  Call call("linear_backward", x);
  const Dtype dtype = call.floating("x", x);
  call.require_like("grad", grad, output_sizes(call, x, weight), dtype);
  const Tensor grad_x = of_x ? call.empty(x.sizes(), dtype) : call.empty({0}, dtype);
  const Tensor grad_weight = of_weight ? call.empty(weight.sizes(), dtype) : call.empty({0}, dtype);
  if (grad.numel() == 0) return call.clear(grad_weight), std::tuple(grad_x, grad_weight);
  const Strided grads = dense_rows(call, grad);
  if (of_x) matmul(grads, dense_rows(call, weight), dense_rows(call, grad_x));
  if (of_weight) matmul(grads.transposed(), dense_rows(call, x), dense_rows(call, grad_weight));
  return {grad_x, grad_weight};
}

}  // namespace
}  // namespace tx::binding

TX_REGISTER(linear, "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
TX_REGISTER(linear_backward,
            "(Tensor grad, Tensor x, Tensor weight, bool of_x, bool of_weight) -> (Tensor, Tensor)")
#endif
