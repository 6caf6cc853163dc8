// Pads or crops any axes of a tensor. Forward moves bits, so it takes every type.
#pragma once

#include "common/base.h"
#include "common/device.h"
#include "common/pad_axis.h"

namespace tx {

struct PadParams {
  // Forward writes `padded` and backward writes `plain`. The one that is written has no gaps.
  char *plain, *padded;
  int element_bytes;
  Dtype dtype;             // backward only
  const char* value;       // one element on the device, or null for 0
  int count;               // at least 1
  PadAxis axes[kMaxAxes];  // innermost first

  // The product of the sizes of the axes from `first` on.
  int64_t rows(int first, PadSide size) const {
    int64_t product = 1;
    for (int i = first; i < count; ++i) product *= axes[i].*size;
    return product;
  }

  // For a padded row along the axes from `first` on: the offset of its source, or kFill.
  TX_SHARED int64_t source_of_row(int first, uint64_t row) const {
    int64_t offset = 0;
    for (int i = first; i < count; ++i) {
      const uint64_t outer = i + 1 < count ? row / axes[i].padded_size : 0;
      const int64_t source = axes[i].run_at(row - outer * axes[i].padded_size).source;
      if (source == kFill) return kFill;
      offset += source * axes[i].stride;
      row = outer;
    }
    return offset;
  }

  // For a plain row along those axes: calls body(offset) on each padded row that repeats it.
  template <class Body>
  TX_SHARED void for_each_copy_of_row(int first, uint64_t row, Body body) const {
    for (int64_t copy = 0, copies = 1; copy < copies; ++copy) {
      uint64_t rest = row, choice = copy;
      int64_t offset = 0;
      copies = 1;
      for (int i = first; i < count; ++i) {
        const uint64_t outer = i + 1 < count ? rest / axes[i].size : 0;
        const int64_t position = rest - outer * axes[i].size;
        rest = outer;
        if (axes[i].copied_once(position, position + 1)) {
          offset += (position - axes[i].start + axes[i].origin) * axes[i].padded_stride;
          continue;
        }
        const Copies along = axes[i].copies_of(position);
        if (along.count == 0) return;
        const uint64_t later = choice ? choice / along.count : 0;
        offset += along[choice - later * along.count] * axes[i].padded_stride;
        choice = later, copies *= along.count;
      }
      body(offset);
    }
  }
};

// Torch aligns complex128 on a GPU, but NumPy need not on the host.
#ifdef __CUDACC__
struct alignas(16) Bytes16 {
#else
struct Bytes16 {
#endif
  uint64_t halves[2];
};

// Calls body(Word{}) with a type of this size.
template <class Body>
void with_word_type(int bytes, Body body) {
  if (bytes == 1) return body(uint8_t{});
  if (bytes == 2) return body(uint16_t{});
  if (bytes == 4) return body(uint32_t{});
  bytes == 8 ? body(uint64_t{}) : body(Bytes16{});
}

void pad_forward(const PadParams& params, const Device& device);
// For every mode but Constant, whose backward is a crop.
void pad_backward(const PadParams& params, const Device& device);

}  // namespace tx
