#define USE_CUDA  // declares the stream functions

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#include <torch/csrc/stable/accelerator.h>

#include "core/runtime.h"
#include "ops/device.h"

namespace torch_ext::device {

const char* dispatch_key() { return "CUDA"; }
bool defines_schemas() { return false; }
std::int32_t type() { return aoti_torch_device_type_cuda(); }
std::int32_t current_index() { return torch::stable::accelerator::getCurrentDeviceIndex(); }

std::shared_ptr<void> make_current(const torch::stable::Tensor& tensor) {
  return std::make_shared<torch::stable::accelerator::DeviceGuard>(tensor.get_device_index());
}

bool on_host(const torch::stable::Tensor& tensor) { return tensor.is_cpu(); }

void addmm(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b, double beta) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_addmm_out(out, out, a, b, beta, 1));
}

}  // namespace torch_ext::device

void* torch_ext::runtime::current_stream() {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device::current_index(), &stream));
  return stream;
}
