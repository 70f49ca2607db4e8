#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "ops/device.h"

namespace torch_ext::device {

const char* dispatch_key() { return "CPU"; }
bool defines_schemas() { return true; }
std::int32_t type() { return aoti_torch_device_type_cpu(); }
std::int32_t current_index() { return -1; }
std::shared_ptr<void> make_current(const torch::stable::Tensor&) { return nullptr; }

// These two are weak, so that the tests of the CUDA kernels on the host can stand in for them.
__attribute__((weak)) bool on_host(const torch::stable::Tensor&) { return true; }

__attribute__((weak)) void addmm(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b,
                                 double beta) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(out, out, a, b, beta, 1));
}

}  // namespace torch_ext::device
