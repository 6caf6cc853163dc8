// Makes the real bindings take CPU tensors for tensors on an emulated device. The linker sends
// their calls of each function here to its __wrap_ version.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "machine.h"

using emulator::context, emulator::current_device;

extern "C" {

decltype(aoti_torch_empty_strided) __real_aoti_torch_empty_strided;

AOTITorchError __wrap_aoti_torch_get_device_type(AtenTensorHandle, int32_t* type) {
  *type = aoti_torch_device_type_cuda();
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_get_device_index(AtenTensorHandle, int32_t* index) {
  *index = context.tensors_device;
  return AOTI_TORCH_SUCCESS;
}

// New memory is full of NaN, so an element that no kernel writes fails a test.
AOTITorchError __wrap_aoti_torch_empty_strided(int64_t rank, const int64_t* sizes,
                                               const int64_t* strides, int32_t dtype, int32_t,
                                               int32_t index, AtenTensorHandle* tensor) {
  if (index != context.tensors_device) return AOTI_TORCH_FAILURE;
  const AOTITorchError status = __real_aoti_torch_empty_strided(
      rank, sizes, strides, dtype, aoti_torch_device_type_cpu(), -1, tensor);
  if (status != AOTI_TORCH_SUCCESS) return status;
  void* data;
  int64_t bytes;
  aoti_torch_get_data_ptr(*tensor, &data);
  aoti_torch_get_storage_size(*tensor, &bytes);
  std::fill_n(static_cast<unsigned char*>(data), bytes, 0xFF);
  return status;
}

AOTITorchError __wrap_aoti_torch_create_device_guard(int32_t index, DeviceGuardHandle* guard) {
  *guard = reinterpret_cast<DeviceGuardHandle>(new int(current_device));
  current_device = index;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_delete_device_guard(DeviceGuardHandle guard) {
  current_device = *reinterpret_cast<int*>(guard);
  delete reinterpret_cast<int*>(guard);
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_get_current_cuda_stream(int32_t index, void** stream) {
  *stream = context.current_stream(index);
  return AOTI_TORCH_SUCCESS;
}
}
