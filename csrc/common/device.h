#pragma once

#include <cstdint>
#include <functional>

namespace tx {

// Where one call's kernels run. CPU kernels need none of it.
struct Device {
  const char* op;  // for error messages
  int index;
  void* stream;
  std::function<char*(int64_t bytes)> allocate;

  // Uninitialised memory from torch's allocator, for the kernels of this call.
  template <class T>
  T* scratch(int64_t count) const {
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
  }
};

}  // namespace tx
