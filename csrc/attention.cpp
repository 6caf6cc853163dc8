// attention takes (batch, heads, positions, dim), and varlen_attention (tokens, heads, dim).
#include "attention.h"

#include <torch/csrc/stable/ops.h>

#include <limits>

#include "binding.h"

namespace tx::binding {
namespace {

// Checks the operands that all four ops share, and fills the kernels' parameters from them.
class Attention {
 public:
  Attention(const char* op, int64_t rank, const Tensor& query, const Tensor& key,
            const Tensor& value, const OptionalTensor& seed, double dropout_p, double scale,
            int64_t causal, bool allow_tf32)
      : call_(op, query), query_(query), key_(key), value_(value), packed_(rank == 3) {
    call_.require(query.dim() == rank && key.dim() == rank && value.dim() == rank,
                  "query, key and value must be ",
                  packed_ ? "(tokens, heads, dim)" : "(batch, heads, length, dim)", ", got ",
                  shape(query), ", ", shape(key), " and ", shape(value));
    dtype_ = call_.floating("query", query);
    params_.heads = query.size(1);
    params_.key_heads = key.size(1);
    params_.head_dim = query.size(-1);
    params_.value_dim = value.size(-1);
    auto key_sizes = with_channels(key, params_.head_dim);
    if (!packed_) key_sizes[0] = query.size(0);
    call_.require_like("key", key, key_sizes, dtype_);
    call_.require_like("value", value, with_channels(key, params_.value_dim), dtype_);
    call_.require(params_.key_heads ? params_.heads % params_.key_heads == 0 : params_.heads == 0,
                  "the query heads must be a multiple of the key heads, got ", params_.heads,
                  " and ", params_.key_heads);
    call_.require(causal >= 0 && causal <= int(Causal::BottomRight),
                  "causal must be 0, 1 or 2, got ", causal);
    params_.query = heads(query);
    params_.key = heads(key);
    params_.value = heads(value);
    params_.scale = scale;
    params_.allow_tf32 = allow_tf32;
    params_.causal = Causal(causal);
    params_.dropout = call_.dropout(seed, dropout_p);
  }

  Attention& padded(const OptionalTensor& mask, const OptionalTensor& query_lengths,
                    const OptionalTensor& key_lengths) {
    params_.batch = query_.size(0);
    params_.queries = call_.padded("query_lengths", query_lengths, params_.batch, query_.size(2));
    params_.keys = call_.padded("key_lengths", key_lengths, params_.batch, key_.size(2));
    if (mask) {
      call_.mask(*mask, {params_.batch, params_.heads, query_.size(2), key_.size(2)});
      params_.mask = broadcast_heads(*mask);
    }
    return *this;
  }

  Attention& packed(const Tensor& query_offsets, const Tensor& key_offsets,
                    int64_t max_query_length, int64_t max_key_length) {
    call_.require(query_offsets.dim() == 1 && query_offsets.size(0) > 0,
                  "query_offsets must have shape (batch + 1,), got ", shape(query_offsets));
    params_.batch = query_offsets.size(0) - 1;
    params_.queries = call_.packed("query_offsets", query_offsets, params_.batch, query_.size(0),
                                   max_query_length);
    params_.keys =
        call_.packed("key_offsets", key_offsets, params_.batch, key_.size(0), max_key_length);
    return *this;
  }

  std::tuple<Tensor, Tensor> forward() {
    const Tensor output = empty_like(query_, params_.value_dim);
    const Tensor stats = call_.empty(with_channels(query_, 2), accumulator_of(dtype_));
    params_.output = heads(output);
    params_.stats = heads(stats);
    if (has_work()) {
      attention_forward(params_, call_.device());
    } else {
      for (const Tensor& result : {output, stats}) torch::stable::fill_(result, 0);
    }
    return {output, stats};
  }

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& output,
                                              const Tensor& stats,
                                              const OptionalTensor& grad_mask = std::nullopt) {
    const auto output_sizes = with_channels(query_, params_.value_dim);
    call_.require_like("grad_output", grad_output, output_sizes, dtype_);
    call_.require_like("output", output, output_sizes, dtype_);
    call_.require_like("stats", stats, with_channels(query_, 2), accumulator_of(dtype_));
    params_.output = heads(output);
    params_.stats = heads(stats);
    const Tensor grad_query = empty_like(query_, params_.head_dim);
    const Tensor grad_key = empty_like(key_, params_.head_dim);
    const Tensor grad_value = empty_like(value_, params_.value_dim);
    if (has_work()) {
      tx::attention_backward(
          params_,
          {heads(grad_output), heads(grad_query), heads(grad_key), heads(grad_value),
           grad_mask ? broadcast_heads(*grad_mask) : Heads{}, grad_mask ? grad_mask->numel() : 0},
          call_.device());
    } else {
      for (const Tensor& grad : {grad_query, grad_key, grad_value}) torch::stable::fill_(grad, 0);
    }
    return {grad_query, grad_key, grad_value};
  }

  // An empty tensor stands for a gradient that nobody asked for.
  Tensor mask_gradient(const OptionalTensor& mask, bool wanted) const {
    if (!wanted) return call_.empty({0}, accumulator_of(dtype_));
    call_.require(mask && dtype_of(*mask) != Dtype::Bool, "only a float mask has a gradient");
    return call_.zeros(mask->sizes(), accumulator_of(dtype_));
  }

 private:
  static std::vector<int64_t> with_channels(const Tensor& tensor, int64_t channels) {
    auto sizes = tensor.sizes().vec();
    sizes.back() = channels;
    return sizes;
  }

  static Heads broadcast_heads(const Tensor& tensor) {
    return {data_of(tensor),
            dtype_of(tensor),
            broadcast_stride(tensor, -4),
            broadcast_stride(tensor, -3),
            broadcast_stride(tensor, -2),
            broadcast_stride(tensor, -1)};
  }

  Heads heads(const Tensor& tensor) const {
    const Sizes strides = tensor.strides();
    const int64_t step = tensor.size(-1) > 1 ? strides.back() : 1;
    if (packed_) return {data_of(tensor), dtype_of(tensor), 0, strides[1], strides[0], step};
    return {data_of(tensor), dtype_of(tensor), strides[0], strides[1], strides[2], step};
  }

  // Keeps heads inside positions where the operand has them so, and merging them is then a view.
  Tensor empty_like(const Tensor& operand, int64_t channels) const {
    const auto sizes = with_channels(operand, channels);
    if (packed_ || operand.stride(1) >= operand.stride(2)) return call_.empty(sizes, dtype_);
    const int64_t head = std::max<int64_t>(channels, 1);
    const int64_t position = head * std::max<int64_t>(sizes[1], 1);
    return call_.empty(sizes, dtype_,
                       {position * std::max<int64_t>(sizes[2], 1), head, position, 1});
  }

  bool has_work() const {
    return params_.batch && params_.heads && params_.value_dim && params_.queries.max_length &&
           params_.keys.max_length;
  }

  Call call_;
  const Tensor &query_, &key_, &value_;
  const bool packed_;
  Dtype dtype_;
  AttentionParams params_{};
};

std::tuple<Tensor, Tensor> attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask,
                                     OptionalTensor query_lengths, OptionalTensor key_lengths,
                                     OptionalTensor seed, double dropout_p, double scale,
                                     int64_t causal, bool allow_tf32) {
  return Attention("attention", 4, query, key, value, seed, dropout_p, scale, causal, allow_tf32)
      .padded(mask, query_lengths, key_lengths)
      .forward();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(
    Tensor grad_output, Tensor output, Tensor stats, Tensor query, Tensor key, Tensor value,
    OptionalTensor mask, OptionalTensor query_lengths, OptionalTensor key_lengths,
    OptionalTensor seed, double dropout_p, double scale, int64_t causal, bool allow_tf32,
    bool mask_needs_grad) {
  Attention op("attention_backward", 4, query, key, value, seed, dropout_p, scale, causal,
               allow_tf32);
  op.padded(mask, query_lengths, key_lengths);
  const Tensor grad_mask = op.mask_gradient(mask, mask_needs_grad);
  return std::tuple_cat(
      op.backward(grad_output, output, stats, mask_needs_grad ? grad_mask : OptionalTensor()),
      std::tuple(grad_mask));
}

std::tuple<Tensor, Tensor> varlen_attention(Tensor query, Tensor key, Tensor value,
                                            Tensor query_offsets, Tensor key_offsets,
                                            int64_t max_query_length, int64_t max_key_length,
                                            OptionalTensor seed, double dropout_p, double scale,
                                            int64_t causal, bool allow_tf32) {
  return Attention("varlen_attention", 3, query, key, value, seed, dropout_p, scale, causal,
                   allow_tf32)
      .packed(query_offsets, key_offsets, max_query_length, max_key_length)
      .forward();
}

std::tuple<Tensor, Tensor, Tensor> varlen_attention_backward(
    Tensor grad_output, Tensor output, Tensor stats, Tensor query, Tensor key, Tensor value,
    Tensor query_offsets, Tensor key_offsets, int64_t max_query_length, int64_t max_key_length,
    OptionalTensor seed, double dropout_p, double scale, int64_t causal, bool allow_tf32) {
  return Attention("varlen_attention_backward", 3, query, key, value, seed, dropout_p, scale,
                   causal, allow_tf32)
      .packed(query_offsets, key_offsets, max_query_length, max_key_length)
      .backward(grad_output, output, stats);
}

}  // namespace
}  // namespace tx::binding

#define RESULTS "Tensor grad_output, Tensor output, Tensor stats, "
#define OPERANDS "Tensor query, Tensor key, Tensor value, "
#define PADDED "Tensor? mask, Tensor? query_lengths, Tensor? key_lengths, "
#define PACKED \
  "Tensor query_offsets, Tensor key_offsets, SymInt max_query_length, SymInt max_key_length, "
#define OPTIONS "Tensor? seed, float dropout_p, float scale, int causal, bool allow_tf32"

TX_REGISTER(attention, "(" OPERANDS PADDED OPTIONS ") -> (Tensor, Tensor)")
TX_REGISTER(attention_backward, "(" RESULTS OPERANDS PADDED OPTIONS
                                ", bool mask_needs_grad) -> (Tensor, Tensor, Tensor, Tensor)")
TX_REGISTER(varlen_attention, "(" OPERANDS PACKED OPTIONS ") -> (Tensor, Tensor)")
TX_REGISTER(varlen_attention_backward,
            "(" RESULTS OPERANDS PACKED OPTIONS ") -> (Tensor, Tensor, Tensor)")
