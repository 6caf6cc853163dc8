// Stands in for csrc/cuda/ptx.cuh, which says what each function does.
#pragma once

#include <cuda_runtime.h>

#include "cuda/types.cuh"

// The kernel runs on, as other blocks would, and its launch then fails.
#define TX_DEVICE_ASSERT(condition, message) \
  ((condition) ? void() : emulator::report("device-side assert triggered: " message))

namespace tx::cuda {

char* shared_memory();
void copy_async(void* shared, const void* global, bool real);
void wait_for_copies();
inline void prefetch(const void*) {}

void load_matrices(uint32_t (&words)[4], const void* row);
void load_matrices_transposed(uint32_t (&words)[4], const void* row);
template <class Element>
void mma(Element, float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

uint32_t pack(BFloat16, float low, float high);
uint32_t pack(Float16, float low, float high);
float widen(Float16 x);
uint32_t round_to_tf32(float x);
float fast_exp2(float x);

}  // namespace tx::cuda
