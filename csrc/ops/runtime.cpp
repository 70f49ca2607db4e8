#include "core/runtime.h"

#include "cells/setup.h"
#include "core/packed.h"
#include "ops/constants.h"
#include "ops/device.h"
#include "ops/tensors.h"

namespace torch_ext::runtime {
namespace {

Tensor as_tensor(const Matrix& matrix) {
  const int64_t sizes[] = {matrix.rows, matrix.columns};
  const int64_t strides[] = {matrix.row_stride, matrix.column_stride};
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      const_cast<void*>(matrix.data), 2, sizes, strides, 0, std::int32_t(dtype_of(matrix.format)),
      device::type(), device::current_index(), &handle));
  return Tensor(handle);
}

// The C interface of torch 2.10 has no function for this overload.
void multiply_into_float32(const Tensor& out, const Tensor& a, const Tensor& b) {
  namespace abi = torch::stable::detail;
  StableIValue stack[] = {abi::from(a), abi::from(b), abi::from(ScalarType::Float), abi::from(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "dtype_out", stack, TORCH_ABI_VERSION));
  abi::to<Tensor>(stack[0]);  // releases the result's handle
}

}  // namespace

int thread_count() { return torch::stable::get_num_threads(); }

void run_tasks(int64_t tasks, void (*run)(const void*, int64_t), const void* context) {
  torch::stable::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) run(context, task);
  });
}

std::shared_ptr<void> allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  // Making a tensor would be a tenth of a one-step call.
  constexpr int64_t kSmall = 32 << 10;
  constexpr std::align_val_t kAlignment{64};
  if (bytes <= kSmall && device::type() == aoti_torch_device_type_cpu()) {
    return {operator new(bytes, kAlignment),
            [=](void* data) { operator delete(data, kAlignment); }};
  }
  const auto owner = std::make_shared<Tensor>(empty({bytes}, ScalarType::Byte));
  return {owner, owner->mutable_data_ptr()};
}

std::function<void()> prepare_product(const Matrix& out, const Matrix& a, const Matrix& b,
                                      bool accumulate) {
  if (a.rows == 0 || b.columns == 0 || (a.columns == 0 && accumulate)) return [] {};
  const Tensor result = as_tensor(out);
  if (a.columns == 0) return [=] { torch::stable::fill_(result, 0); };
  const Tensor left = as_tensor(a), right = as_tensor(b);
  if (a.format != out.format) return [=] { multiply_into_float32(result, left, right); };
  return [=] { device::addmm(result.get(), left.get(), right.get(), accumulate); };
}

}  // namespace torch_ext::runtime

// For torch_ext/_library.py. An unknown name gives -1.
extern "C" TE_EXPORTED int torch_ext_constant(const char* text) {
  using namespace torch_ext;
  const std::string_view name = text;
  for (const FormatCode& code : kOperandCodes) {
    if (name == code.name) return &code - kOperandCodes;
  }
  for (const FormatCode& code : kPackedCodes) {
    if (name == code.name) return &code - kPackedCodes;
  }
  if (name == "max width") return kMaxWidth;
  if (name == "max int8 depth") return kMaxInt8Depth;
  return name == "rows in a pack" ? kPackedRows : -1;
}
