#include "cuda/recurrent_scan.cuh"

void tx::scan(const ScanParams& p, const Device& device) {
  using namespace cuda;
  if (p.dtype == Dtype::BFloat16) return scan_elements<BFloat16>(p, device);
  if (p.dtype == Dtype::Float16) return scan_elements<Float16>(p, device);
  with_compute_type(p.dtype, [&]<class T>(T) { scan_elements<T>(p, device); });
}
