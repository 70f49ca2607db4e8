#include "core/runtime.h"

#include "ops/device.h"
#include "ops/tensors.h"

namespace torch_ext::runtime {
namespace {

template <class T>
Tensor as_tensor(const Matrix<T>& matrix) {
  const int64_t sizes[] = {matrix.rows, matrix.columns};
  const int64_t strides[] = {matrix.row_stride, matrix.column_stride};
  const auto dtype = sizeof(T) == 4 ? aoti_torch_dtype_float32() : aoti_torch_dtype_float64();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(const_cast<T*>(matrix.data), 2, sizes,
                                                            strides, 0, dtype, device::type(),
                                                            device::current_index(), &handle));
  return Tensor(handle);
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

template <class T>
void matmul(T* out, int64_t out_stride, const Matrix<T>& a, const Matrix<T>& b, bool accumulate) {
  if (a.rows == 0 || b.columns == 0) return;
  const Tensor result = as_tensor<T>({out, a.rows, b.columns, out_stride});
  if (a.columns > 0) {
    device::addmm(result.get(), as_tensor(a).get(), as_tensor(b).get(), accumulate);
  } else if (!accumulate) {
    torch::stable::fill_(result, 0);
  }
}

template void matmul(float*, int64_t, const Matrix<float>&, const Matrix<float>&, bool);
template void matmul(double*, int64_t, const Matrix<double>&, const Matrix<double>&, bool);

}  // namespace torch_ext::runtime
