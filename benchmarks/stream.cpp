// Moves bytes and computes nothing, for the bandwidth ceiling. bandwidth.py builds it.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "cpu/simd.h"

namespace {

constexpr int64_t kLine = 64, kPrefetchBytes = 2048;
using tx::cpu::kVectorBytes;
using Vector = uint64_t __attribute__((vector_size(kVectorBytes), may_alias));

}  // namespace

// Reads `read` lines and writes `written`, in `steps` turns. Each side is cut into `streams`
// stretches that advance together, as a kernel's operands do. If `copies`, memcpy moves as many
// lines as the two sides have in common. Gives a checksum of what else it read.
extern "C" uint64_t stream(const char* from, int64_t read, char* to, int64_t written, int64_t steps,
                           int64_t streams, bool copies, int64_t repeats) {
  const int64_t parts = steps * streams;
  const int64_t reads = (read + parts - 1) / parts, writes = (written + parts - 1) / parts;
  Vector sums[kLine / kVectorBytes] = {};
  for (; repeats > 0; --repeats) {
    for (int64_t step = 0; step < steps; ++step) {
      for (int64_t part = step; part < parts; part += steps) {
        const char* const source = from + std::min(part * reads, read) * kLine;
        char* const target = to + std::min(part * writes, written) * kLine;
        const int64_t in = std::clamp<int64_t>(read - part * reads, 0, reads) * kLine;
        const int64_t out = std::clamp<int64_t>(written - part * writes, 0, writes) * kLine;
        const int64_t copied = copies ? std::min(in, out) : 0;
        if (copied) std::memcpy(target, source, copied);
        for (int64_t i = copied; i < in; i += kLine) {
          if (streams > 1) __builtin_prefetch(source + i + kPrefetchBytes);
          for (int v = 0; v < kLine / kVectorBytes; ++v)
            sums[v] += reinterpret_cast<const Vector*>(source + i)[v];
        }
        if (out > copied) std::memset(target + copied, 0, out - copied);
      }
    }
    asm volatile("" ::: "memory");  // or the repeats could be merged
  }
  uint64_t total = 0;
  for (const Vector& sum : sums) {
    for (int lane = 0; lane < kVectorBytes / 8; ++lane) total += sum[lane];
  }
  return total;
}
