// One file for each kind of product, so that they compile side by side.
#include "cuda/attention_backward.cuh"
#include "cuda/attention_forward.cuh"

template struct tx::cuda::Tiled<tx::cuda::SplitTf32>;
