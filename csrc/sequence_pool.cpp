#include "sequence_pool.h"

#include "binding.h"

namespace tx::binding {
namespace {

// Checks all that forward and backward share. `input` is the shape of the tokens.
SequencePoolParams describe(Call& call, Sizes input, const OptionalTensor& lengths,
                            const OptionalTensor& offsets, int64_t mode) {
  call.require(mode >= 0 && mode <= int(Pooling::Last), "the mode must be from 0 to 5, got ", mode);
  call.require(!(lengths && offsets), "takes lengths or offsets, got both");
  call.require(input.size() == (offsets ? 2 : 3) && *std::ranges::min_element(input) >= 0,
               "input must be ", offsets ? "(tokens, features)" : "(batch, width, features)",
               ", got ", ShapeOf{input});
  if (!offsets) return {Pooling(mode), call.padded("lengths", lengths, input[0], input[1])};
  call.require(offsets->dim() == 1 && offsets->numel() > 0,
               "offsets must have shape (batch + 1,), got ", shape(*offsets));
  const int64_t longest = std::min(input[0], Sequences::kMaxLength);
  return {Pooling(mode), call.packed("offsets", *offsets, offsets->numel() - 1, input[0], longest)};
}

void attach(SequencePoolParams& p, const Tensor& tokens, const Tensor& pooled) {
  p.tokens = last_two_axes(tokens);
  p.batch_stride = broadcast_stride(tokens, -3);
  p.pooled = last_two_axes(pooled);
}

std::tuple<Tensor, Tensor> sequence_pool(Tensor input, OptionalTensor lengths,
                                         OptionalTensor offsets, int64_t mode) {
  Call call("sequence_pool", input);
  const Dtype dtype = call.floating("input", input);
  SequencePoolParams p = describe(call, input.sizes(), lengths, offsets, mode);
  const int64_t batch = p.sequences.batch, columns = input.size(-1);
  const Tensor pooled = call.empty({batch, columns}, dtype);
  const Tensor winners = call.empty({batch, p.mode == Pooling::Max ? columns : 0}, Dtype::Int32);
  attach(p, input, pooled);
  p.winners = reinterpret_cast<int32_t*>(data_of(winners));
  if (pooled.numel()) sequence_pool_forward(p, call.device());
  return {pooled, winners};
}

Tensor sequence_pool_backward(Tensor grad, Tensor winners, std::vector<int64_t> sizes,
                              OptionalTensor lengths, OptionalTensor offsets, int64_t mode) {
  Call call("sequence_pool_backward", grad);
  const Dtype dtype = call.floating("grad", grad);
  SequencePoolParams p = describe(call, sizes, lengths, offsets, mode);
  const int64_t batch = p.sequences.batch, columns = sizes.back();
  call.require_like("grad", grad, {batch, columns}, dtype);
  call.require_like("winners", winners, {batch, p.mode == Pooling::Max ? columns : 0},
                    Dtype::Int32);
  if (grad.numel() == 0) return call.zeros(sizes, dtype);
  const Tensor grad_input = call.empty(sizes, dtype);
  attach(p, grad_input, grad);
  p.winners = reinterpret_cast<int32_t*>(call.contiguous(winners));
  if (grad_input.numel()) tx::sequence_pool_backward(p, call.device());
  return grad_input;
}

}  // namespace
}  // namespace tx::binding

TX_REGISTER(sequence_pool,
            "(Tensor input, Tensor? lengths, Tensor? offsets, int mode) -> (Tensor, Tensor)")
TX_REGISTER(sequence_pool_backward,
            "(Tensor grad, Tensor winners, SymInt[] sizes, Tensor? lengths, Tensor? offsets, "
            "int mode) -> Tensor")
