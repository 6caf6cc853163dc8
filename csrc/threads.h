// Torch's thread pool, for CPU kernels, which include no torch header.
#pragma once

#include <cstdint>
#include <functional>

namespace tx {

// How many threads to use on `work`, when a thread is worth waking for `grain` of it.
int64_t threads_for(double work, double grain);

// Calls body(0) to body(workers - 1), in parallel where torch allows, and rethrows what they throw.
void run_workers(int64_t workers, const std::function<void(int64_t)>& body);

}  // namespace tx
