// Chooses attention's kernels, and copies operands that the tiled ones could not read in place.
#include <algorithm>

#include "cuda/attention_kernels.cuh"
#include "cuda/attention_partition.cuh"
#include "cuda/launch.cuh"

namespace tx::cuda {
namespace {

constexpr int kCopyThreads = 256;

struct Extent {
  int64_t batch, heads, positions, channels;
};

// Each thread gathers 16 bytes of the dense copy.
template <class Word>
__global__ void gather_rows(Heads from, Extent extent, Word* to) {
  constexpr int kWords = 16 / sizeof(Word);
  const int64_t index = int64_t(blockIdx.x) * kCopyThreads + threadIdx.x;
  const int64_t packs = ceil_div(extent.channels, kWords), row = index / packs;
  const int64_t sequence = row / extent.positions, first = index % packs * kWords;
  if (sequence >= extent.batch * extent.heads) return;
  const Row source =
      from.row(sequence / extent.heads, sequence % extent.heads, row % extent.positions);
  Pack<Word, kWords> words;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    words.elements[i] = first + i < extent.channels ? element<Word>(source, first + i) : 0;
  }
  reinterpret_cast<Pack<Word, kWords>*>(to)[index] = words;
}

void align(Heads& tensor, const Sequences& sequences, int64_t heads, int64_t channels,
           const Device& device) {
  const int size = size_of(tensor.dtype), per_pack = 16 / size;
  const int64_t strides = tensor.batch_stride | tensor.head_stride | tensor.position_stride;
  const bool aligned =
      tensor.step == 1 && uintptr_t(tensor.data) % 16 == 0 && (strides | channels) % per_pack == 0;
  if (aligned || channels == 0) return;
  // A broadcast axis stays one.
  const Extent extent{tensor.batch_stride ? sequences.batch : 1, tensor.head_stride ? heads : 1,
                      tensor.position_stride ? sequences.positions : 1, channels};
  const int64_t row = round_up(channels, per_pack), head = row * extent.positions;
  const int64_t elements = extent.batch * extent.heads * head;
  char* const copy = device.scratch<char>(elements * size);
  const Grid grid{ceil_div(elements / per_pack, kCopyThreads), kCopyThreads};
  if (size == 2) {
    launch(gather_rows<uint16_t>, grid, device, tensor, extent, reinterpret_cast<uint16_t*>(copy));
  } else {
    launch(gather_rows<uint32_t>, grid, device, tensor, extent, reinterpret_cast<uint32_t*>(copy));
  }
  tensor = {copy,
            tensor.dtype,
            tensor.batch_stride ? head * extent.heads : 0,
            tensor.head_stride ? head : 0,
            tensor.position_stride ? row : 0,
            1};
}

bool is_tiled(const AttentionParams& p) {
  return p.query.dtype != Dtype::Float64 && p.head_dim > 0 &&
         std::max(p.head_dim, p.value_dim) <= kMaxTiledDim &&
         std::max({p.queries.positions * p.group(), p.keys.positions, p.batch, p.heads}) <=
             kMaxTiledRows;
}

AttentionParams with_aligned_operands(AttentionParams p, const Device& device) {
  align(p.query, p.queries, p.heads, p.head_dim, device);
  align(p.key, p.keys, p.key_heads, p.head_dim, device);
  align(p.value, p.keys, p.key_heads, p.value_dim, device);
  return p;
}

template <class Body>
void with_tiled_kernels(const AttentionParams& p, Body body) {
  if (p.query.dtype == Dtype::BFloat16) return body(Tiled<BFloat16>{});
  if (p.query.dtype == Dtype::Float16) return body(Tiled<Float16>{});
  p.allow_tf32 ? body(Tiled<Tf32>{}) : body(Tiled<SplitTf32>{});
}

}  // namespace
}  // namespace tx::cuda

void tx::attention_forward(const AttentionParams& params, const Device& device) {
  using namespace cuda;
  if (!is_tiled(params)) return plain_forward(params, device);
  const AttentionParams p = with_aligned_operands(params, device);
  with_tiled_kernels(p,
                     [&](auto kernels) { kernels.forward(p, summarize_mask(p, device), device); });
}

void tx::attention_backward(const AttentionParams& params, const AttentionGradients& gradients,
                            const Device& device) {
  using namespace cuda;
  if (!is_tiled(params)) return plain_backward(params, gradients, device);
  AttentionParams p = with_aligned_operands(params, device);
  AttentionGradients grads = gradients;
  align(p.output, p.queries, p.heads, p.value_dim, device);
  align(grads.output, p.queries, p.heads, p.value_dim, device);
  with_tiled_kernels(
      p, [&](auto kernels) { kernels.backward(p, grads, summarize_mask(p, device), device); });
}
