// What the emulator's own files share.
#pragma once

#include <cuda_runtime.h>

struct Stream {
  int device;
};

namespace emulator {

// What torch would know. Tests set the first two.
struct Context {
  int tensors_device = 0, stream = 0;
  Stream* current_stream(int device);
};
extern Context context;
extern thread_local int current_device;

// Runs every block of the grid, and returns the message of a fault or null.
const char* run_grid(const cudaLaunchConfig_t& config, bool backwards,
                     const std::function<void()>& thread);

// Faults unless these 16 bytes are aligned, and inside the block's shared memory.
void require_shared_pack(const void* address);

}  // namespace emulator
