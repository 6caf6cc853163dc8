#include "crf.h"

#include "binding.h"

namespace tx::binding {
namespace {

CrfParams describe(Call& call, const Tensor& emissions, const Tensor& transitions,
                   const OptionalTensor& start, const OptionalTensor& end,
                   const OptionalTensor& mask, const OptionalTensor& path) {
  const Dtype computed = accumulator_of(call.floating("emissions", emissions));
  call.require(emissions.dim() == 3, "emissions must be (batch, steps, tags), got ",
               shape(emissions));
  const int64_t batch = emissions.size(0), steps = emissions.size(1), tags = emissions.size(2);
  call.require(tags >= 1 && tags <= CrfParams::kMaxTags, "takes from 1 to ", CrfParams::kMaxTags,
               " tags, got ", tags);
  const auto checked = [&](const char* name, const OptionalTensor& tensor, Sizes sizes,
                           Dtype dtype) -> const char* {
    if (!tensor) return nullptr;
    call.require_like(name, *tensor, sizes, dtype);
    return call.contiguous(*tensor);
  };
  const CrfParams p{
      .batch = batch,
      .steps = steps,
      .tags = tags,
      .emissions = last_two_axes(emissions),
      .batch_stride = emissions.stride(0),
      .transitions = checked("transitions", transitions, {tags, tags}, computed),
      .start = checked("start", start, {tags}, computed),
      .end = checked("end", end, {tags}, computed),
      .mask = reinterpret_cast<const bool*>(checked("mask", mask, {batch, steps}, Dtype::Bool)),
      .path = path ? call.integers("tags", *path, {batch, steps}) : nullptr};
  for (int64_t row = 0; p.path && call.on_host() && row < batch; ++row) {
    for (int64_t step = 0; step < steps; ++step) {
      if (p.has_valid_tag(row, step)) continue;
      call.require(false, "tags that the mask keeps must be from 0 to ", tags - 1, ", got ",
                   p.path[row * steps + step], " at step ", step, " of sequence ", row);
    }
  }
  return p;
}

std::tuple<Tensor, Tensor> crf_log_likelihood(Tensor emissions, Tensor transitions,
                                              OptionalTensor start, OptionalTensor end,
                                              OptionalTensor mask, OptionalTensor tags) {
  Call call("crf_log_likelihood", emissions);
  CrfParams p = describe(call, emissions, transitions, start, end, mask, tags);
  const Dtype computed = accumulator_of(p.emissions.dtype);
  const Tensor likelihoods = call.empty({p.batch}, computed);
  const Tensor alphas = call.empty(emissions.sizes(), computed);
  p.likelihoods = data_of(likelihoods);
  p.alphas = data_of(alphas);
  if (p.batch) crf_forward(p, call.device());
  return {likelihoods, alphas};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> crf_log_likelihood_backward(
    Tensor grad, Tensor alphas, Tensor emissions, Tensor transitions, OptionalTensor start,
    OptionalTensor end, OptionalTensor mask, OptionalTensor tags) {
  Call call("crf_log_likelihood_backward", emissions);
  CrfParams p = describe(call, emissions, transitions, start, end, mask, tags);
  const Dtype computed = accumulator_of(p.emissions.dtype);
  call.require_like("grad", grad, {p.batch}, computed);
  call.require_like("alphas", alphas, emissions.sizes(), computed);
  const Tensor grad_emissions = call.empty(emissions.sizes(), p.emissions.dtype);
  const Tensor grad_transitions = call.empty({p.tags, p.tags}, computed);
  const Tensor grad_start = call.empty({p.tags}, computed);
  const Tensor grad_end = call.empty({p.tags}, computed);
  p.emissions = last_two_axes(grad_emissions);
  p.batch_stride = grad_emissions.stride(0);
  p.likelihoods = call.contiguous(grad);
  p.alphas = call.contiguous(alphas);
  crf_backward(p, {data_of(grad_transitions), data_of(grad_start), data_of(grad_end)},
               call.device());
  return {grad_emissions, grad_transitions, grad_start, grad_end};
}

Tensor crf_decode(Tensor emissions, Tensor transitions, OptionalTensor start, OptionalTensor end,
                  OptionalTensor mask) {
  Call call("crf_decode", emissions);
  const CrfParams p = describe(call, emissions, transitions, start, end, mask, {});
  const Tensor best = call.empty({p.batch, p.steps}, Dtype::Int64);
  if (best.numel()) tx::crf_decode(p, reinterpret_cast<int64_t*>(data_of(best)), call.device());
  return best;
}

}  // namespace
}  // namespace tx::binding

#define TX_CRF "Tensor emissions, Tensor transitions, Tensor? start, Tensor? end, Tensor? mask"
TX_REGISTER(crf_log_likelihood, "(" TX_CRF ", Tensor? tags) -> (Tensor, Tensor)")
TX_REGISTER(crf_log_likelihood_backward, "(Tensor grad, Tensor alphas, " TX_CRF
                                         ", Tensor? tags) -> (Tensor, Tensor, Tensor, Tensor)")
TX_REGISTER(crf_decode, "(" TX_CRF ") -> Tensor")
