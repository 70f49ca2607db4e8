// The operands of PyTorch's matrix products.
#pragma once

#include "cuda/formats.h"
#include "cuda/rows.h"

namespace torch_ext::cuda {

using runtime::Matrix;

template <class T>
Matrix matrix_at(const T* data, int64_t rows, int64_t columns) {
  return {data, kFormatOf<T>, rows, columns, greater(1, columns)};
}

// A matrix that owns its memory, if it is a copy.
struct Operand : Matrix {
  explicit Operand(const Matrix& view) : Matrix(view) {}
  Operand(Format format, int64_t rows, int64_t columns);  // uninitialised, with aligned rows

  TE_INLINE static void* row(const Matrix& matrix, int64_t index) {
    return const_cast<char*>(static_cast<const char*>(matrix.data)) +
           index * matrix.row_stride * bytes_of(matrix.format);
  }

 private:
  runtime::Buffer<char> memory_{0};
};

// Copies of matrices with contiguous rows, each from one type to another. They share a launch,
// since a small layer's time goes to the host's launches.
class Copies {
 public:
  void add(const Matrix& to, const Matrix& from);
  // A view if the matrix has that format, and otherwise a copy, which run() fills.
  Operand converted(const Matrix& matrix, Format format);
  void run();

  struct Copy {
    Matrix to, from;
  };
  static constexpr int kMost = 16;

 private:
  FixedList<Copy, kMost> list_;
};

// The stored type, and that in which this device's GEMMs take a call's operands.
Precision gemm_precision(Precision precision);

// Of a matrix with contiguous rows. It is copied only if need be, as is the next.
Operand converted(const Matrix& matrix, Format format);

// A sequence tensor as a matrix whose padded rows are zero.
Operand live_rows(const Batch& batch, const Steps<const char>& tensor, int64_t width,
                  Precision precision);

// What one direction reads in some of its steps, as [step][sequence]; zero past a length.
Operand window_rows(const Batch& batch, const Steps<const char>& tensor, int64_t width,
                    Precision precision, Range steps, bool reversed);

// out = a b, or out += a b. `out` has the operands' type or float32.
void multiply(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate = false);

}  // namespace torch_ext::cuda
