#include "ops/tensors.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "ops/device.h"

namespace torch_ext {
namespace {

// Faulting a large fresh buffer in by 4 KiB pages can take longer than computing its contents.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor, [[maybe_unused]] int64_t elements) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (elements < int64_t(kHugePage / 8) || !tensor.is_cpu()) return;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  const auto begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const auto end = (address + elements * tensor.element_size()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

std::string describe_device(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

std::int32_t device_type(const Tensor& tensor) {
  std::int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

bool is_integer(ScalarType dtype) {
  using S = ScalarType;
  for (S candidate :
       {S::Long, S::Int, S::Short, S::Char, S::Byte, S::UInt16, S::UInt32, S::UInt64}) {
    if (dtype == candidate) return true;
  }
  return false;
}

}  // namespace

std::string describe(Shape shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + "]";
}

std::string describe(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Half:
      return "float16";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Bool:
      return "bool";
    default:
      return torch::headeronly::toString(dtype);
  }
}

ScalarType arithmetic_dtype(ScalarType dtype, const char* name) {
  if (dtype == ScalarType::Half || dtype == ScalarType::BFloat16) return ScalarType::Float;
  TE_CHECK(dtype == ScalarType::Float || dtype == ScalarType::Double, name,
           " must be float32, float64, float16 or bfloat16, got ", describe(dtype));
  return dtype;
}

Tensor empty(Shape shape, ScalarType dtype) {
  constexpr size_t kUsualRank = 8;
  int64_t usual[kUsualRank];
  std::vector<int64_t> unusual(shape.size() > kUsualRank ? shape.size() : 0);
  int64_t* strides = unusual.empty() ? usual : unusual.data();
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    TE_CHECK(!__builtin_mul_overflow(stride, greater(1, shape[dim]), &stride), "a tensor of shape ",
             describe(shape), " has too many elements");
  }
  namespace abi = torch::stable::detail;
  const auto code = abi::to<std::int32_t>(abi::from(dtype));
  TE_CHECK(!__builtin_mul_overflow(stride, int64_t(aoti_torch_dtype_element_size(code)), &stride),
           "a tensor of shape ", describe(shape), " needs more bytes than 64 bits can count");
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides, code, device::type(),
                               device::current_index(), &handle) != AOTI_TORCH_SUCCESS) {
    // The stable ABI loses the exception's type. Batch-size finders look for these words.
    fail(device::dispatch_key(), " out of memory. Cannot allocate ", describe(shape),
         " elements of ", describe(dtype));
  }
  Tensor tensor(handle);
  prefer_huge_pages(tensor, tensor.numel());
  return tensor;
}

Tensor as_dtype(const Tensor& tensor, ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : torch::stable::to(tensor, dtype);
}

Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

Tensor as_indices(const Tensor& tensor, const char* name) {
  TE_CHECK(is_integer(tensor.scalar_type()), name, " must have an integer dtype, got ",
           describe(tensor.scalar_type()));
  TE_CHECK(tensor.dim() == 1, name, " must be one-dimensional, got shape ",
           describe(tensor.sizes()));
  return as_contiguous(as_dtype(tensor, ScalarType::Long));
}

std::shared_ptr<void> enter_device(const Tensor& tensor, const char* name) {
  TE_CHECK(device_type(tensor) == device::type(), name, " is on ", describe_device(tensor),
           ", but another argument is on a ", device::dispatch_key(), " device");
  return device::make_current(tensor);
}

void check_same_device(const Tensor& tensor, const char* name, const Tensor& anchor) {
  TE_CHECK(device_type(tensor) == device::type() &&
               (tensor.is_cpu() || tensor.get_device_index() == anchor.get_device_index()),
           name, " must be on ", describe_device(anchor), ", like the input, got ",
           describe_device(tensor));
}

}  // namespace torch_ext
