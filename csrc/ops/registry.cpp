// The C interface, unlike the registration macros, takes the dispatch key at run time. That lets
// every library link the same compiled ops.
#include "ops/registry.h"

#include "ops/device.h"

namespace torch_ext {

bool register_op(const std::string& name, const std::string& signature, BoxedKernel kernel) {
  static TorchLibraryHandle schemas = nullptr, kernels = nullptr;  // never unloaded
  if (!kernels) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_fragment("torch_ext", __FILE__, 0, &schemas));
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_library_init_impl("torch_ext", device::dispatch_key(), __FILE__, 0, &kernels));
  }
  if (device::defines_schemas()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_library_def(schemas, (name + signature).c_str()));
  }
  TORCH_ERROR_CODE_CHECK(torch_library_impl(kernels, name.c_str(), kernel, TORCH_ABI_VERSION));
  return true;
}

}  // namespace torch_ext
