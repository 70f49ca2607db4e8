// What kernels borrow from PyTorch without seeing its headers. Implemented in ops/.
#pragma once

#include <memory>

#include "core/common.h"

namespace torch_ext::runtime {

int thread_count();

// Calls run(context, task) for each task in [0, tasks). Tasks may run one after another.
void run_tasks(int64_t tasks, void (*run)(const void*, int64_t), const void* context);

// Uninitialised, 64-byte aligned memory on the current device of this library's backend.
std::shared_ptr<void> allocate(int64_t bytes);

template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(allocate(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

// The rest serves the CUDA backend alone.

template <class T>
struct Matrix {
  const T* data;
  int64_t rows, columns, row_stride, column_stride = 1;

  TE_INLINE Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// out = a b, or out += a b, on the current stream.
template <class T>
void matmul(T* out, int64_t out_stride, const Matrix<T>& a, const Matrix<T>& b, bool accumulate);

void* current_stream();

}  // namespace torch_ext::runtime
