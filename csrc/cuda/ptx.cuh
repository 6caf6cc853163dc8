// Everything that needs a real GPU's instructions. tests/emulator has a host version of this file.
#pragma once

#include <cuda_runtime.h>

#include <cassert>
#include <cstdint>

#include "cuda/types.cuh"

// Stops the kernel, and fails the next call that waits for the device.
#define TX_DEVICE_ASSERT(condition, message) assert((condition) && message)

namespace tx::cuda {

TX_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

TX_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 aligned bytes. Unless `real`, it writes zeros and reads nothing.
TX_DEVICE void copy_async(void* shared, const void* global, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(real ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
TX_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts to bring a line of global memory into the second-level cache.
TX_DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Lanes 8i to 8i + 7 name the 16-byte rows of matrix i. Lane l gets word l % 4 of row l / 4.
TX_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix of 8 x 8 16-bit elements transposed.
TX_DEVICE void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16 x 8) += a (16 x 32 bytes) b (32 bytes x 8), across the warp. A float is read as TF32.
#define TX_DEFINE_MMA(Element, shape, type)                                                    \
  TX_DEVICE void mma(Element, float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                       \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));          \
  }
TX_DEFINE_MMA(BFloat16, "m16n8k16", "bf16")
TX_DEFINE_MMA(Float16, "m16n8k16", "f16")
TX_DEFINE_MMA(float, "m16n8k8", "tf32")
#undef TX_DEFINE_MMA

// Rounds two values into one word, the first in its low half.
TX_DEVICE uint32_t pack(BFloat16, float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

TX_DEVICE uint32_t pack(Float16, float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

TX_DEVICE float widen(Float16 x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

TX_DEVICE uint32_t round_to_tf32(float x) {
  uint32_t word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}

// Within 2 ulp. Denormal results become 0.
TX_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace tx::cuda
