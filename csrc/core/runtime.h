// What kernels borrow from PyTorch without seeing its headers. Implemented in ops/.
#pragma once

#include <functional>
#include <memory>

#include "core/precision.h"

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

struct Matrix {
  const void* data;
  Format format;
  int64_t rows, columns, row_stride, column_stride = 1;

  TE_INLINE Matrix transposed() const {
    return {data, format, columns, rows, column_stride, row_stride};
  }
  Matrix part(Range some_rows, Range some_columns) const {
    const int64_t first = some_rows.begin * row_stride + some_columns.begin * column_stride;
    return {static_cast<const char*>(data) + first * bytes_of(format),
            format,
            some_rows.size(),
            some_columns.size(),
            row_stride,
            column_stride};
  }
};

// Each call of the result sets out = a b, or adds that to it, on the current stream. Half types
// may give a float32 product, which cannot be added.
std::function<void()> prepare_product(const Matrix& out, const Matrix& a, const Matrix& b,
                                      bool accumulate = false);

void* current_stream();

}  // namespace torch_ext::runtime
