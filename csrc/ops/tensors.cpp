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

// Sharded training frees a parameter by resizing its storage, and leaves its shape.
void check_storage(const Tensor& tensor, Name name) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t first = tensor.storage_offset(), element = tensor.element_size();
  int64_t last = first, held;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return;
    last += (sizes[dim] - 1) * strides[dim];
  }
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &held));
  if (held > 0 && reinterpret_cast<std::intptr_t>(tensor.const_data_ptr()) == first * element) {
    held = 0;
  }
  TE_CHECK(held >= (last + 1) * element, name, " must have ", (last + 1) * element,
           " bytes of storage for its shape ", describe(sizes), ", got ", held,
           ": was it freed or resized?");
}

// Through our own allocation, so that running out of memory is always reported alike.
Tensor copy_as(const Tensor& tensor, ScalarType dtype) {
  if (device_type(tensor) != device::type()) {
    return torch::stable::contiguous(torch::stable::to(tensor, dtype));
  }
  Tensor copy = empty(tensor.sizes(), dtype);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor.get(), 0));
  return copy;
}

}  // namespace

// The ABI's codes are ScalarType's numbers, which saved TorchScript files also fix.
ScalarType dtype_of(const Tensor& tensor) {
  std::int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return ScalarType(code);
}

ScalarType dtype_of(Format format) {
  if (is_half(format)) return format == Format::kFloat16 ? ScalarType::Half : ScalarType::BFloat16;
  return format == Format::kFloat64 ? ScalarType::Double : ScalarType::Float;
}

Format format_of(ScalarType dtype) {
  if (dtype == ScalarType::Half) return Format::kFloat16;
  if (dtype == ScalarType::BFloat16) return Format::kBFloat16;
  return dtype == ScalarType::Double ? Format::kFloat64 : Format::kFloat32;
}

std::string describe(ScalarType dtype) {
  using S = ScalarType;
  constexpr std::pair<S, const char*> kNames[] = {{S::Float, "float32"}, {S::Double, "float64"},
                                                  {S::Half, "float16"},  {S::BFloat16, "bfloat16"},
                                                  {S::Long, "int64"},    {S::Int, "int32"},
                                                  {S::Byte, "uint8"},    {S::Bool, "bool"}};
  for (const auto& [known, name] : kNames) {
    if (dtype == known) return name;
  }
  return torch::headeronly::toString(dtype);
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
  const auto code = std::int32_t(dtype);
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
  return dtype_of(tensor) == dtype ? tensor : copy_as(tensor, dtype);
}

Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copy_as(tensor, dtype_of(tensor));
}

Tensor as_indices(const Tensor& tensor, const char* name) {
  TE_CHECK(is_integer(dtype_of(tensor)), name, " must have an integer dtype, got ",
           describe(dtype_of(tensor)));
  TE_CHECK(tensor.dim() == 1, name, " must be one-dimensional, got shape ",
           describe(tensor.sizes()));
  check_storage(tensor, name);
  return as_contiguous(as_dtype(tensor, ScalarType::Long));
}

std::shared_ptr<void> enter_device(const Tensor& tensor, const char* name) {
  TE_CHECK(device_type(tensor) == device::type(), name, " is on ", describe_device(tensor),
           ", but another argument is on a ", device::dispatch_key(), " device");
  check_storage(tensor, name);
  return device::make_current(tensor);
}

void admit(const Tensor& tensor, Name name, const Tensor& anchor) {
  TE_CHECK(device_type(tensor) == device::type() &&
               (tensor.is_cpu() || tensor.get_device_index() == anchor.get_device_index()),
           name.text, " must be on ", describe_device(anchor), ", like the input, got ",
           describe_device(tensor));
  check_storage(tensor, name);
}

}  // namespace torch_ext
