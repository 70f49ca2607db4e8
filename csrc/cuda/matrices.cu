#include "cuda/matrices.h"

namespace torch_ext::cuda {
namespace {

// source(row) gives the address of a row to copy, or null for zeros.
template <class Source>
Operand gather(int64_t rows, int64_t width, Precision precision, const Source& source) {
  const Operand copy(precision.operand, rows, width);
  const Matrix to = copy;
  each_cell(rows, width, [=] __device__(int64_t row, int64_t column) {
    const void* from = source(row);
    if (to.format == Format::kFloat64) {
      store_as(Operand::row(to, row), column, to.format,
               from ? load_as<double>(from, column, precision.stored) : 0);
    } else {
      store_as(Operand::row(to, row), column, to.format,
               from ? load_as<float>(from, column, precision.stored) : 0);
    }
  });
  return copy;
}

}  // namespace

// cuBLAS has its fastest kernels for rows that start at multiples of 16 bytes.
Operand::Operand(Format format, int64_t rows, int64_t columns)
    : Matrix{nullptr, format, rows, columns, round_up(greater(1, columns), 16 / bytes_of(format))},
      memory_(rows * row_stride * bytes_of(format)) {
  data = memory_.data();
}

// Whether float32 may be cut to TF32 is PyTorch's own setting there.
Precision gemm_precision(Precision precision) {
  const bool stays =
      is_half(precision.operand) ? has_tensor_cores() : precision.operand == Format::kFloat64;
  return {precision.stored, stays ? precision.operand : Format::kFloat32};
}

Operand converted(const Matrix& matrix, Format format) {
  if (matrix.format == format) return Operand(matrix);
  return gather(matrix.rows, matrix.columns, {matrix.format, format},
                [=] __device__(int64_t row) -> const void* { return Operand::row(matrix, row); });
}

Operand live_rows(const Batch& batch, const Steps<const char>& tensor, int64_t width,
                  Precision precision) {
  const Steps<const char> plain = as_steps(batch, tensor.data, width * bytes_of(precision.stored));
  if (!batch.may_have_padding() && tensor.sequence_stride == plain.sequence_stride &&
      tensor.step_stride == plain.step_stride) {
    return converted({tensor.data, precision.stored, batch.rows, width, greater(1, width)},
                     precision.operand);
  }
  const runtime::Buffer<Position> table = locate_rows(batch);
  const Position* positions = table.data();
  return gather(batch.rows, width, precision, [=] __device__(int64_t row) -> const void* {
    const Position at = positions[row];
    return at.live() ? batch.at(tensor, at.b, at.t) : nullptr;
  });
}

Operand window_rows(const Batch& batch, const Steps<const char>& tensor, int64_t width,
                    Precision precision, Range steps, bool reversed) {
  return gather(steps.size() * batch.size, width, precision,
                [=] __device__(int64_t row) -> const void* {
                  const int64_t b = row % batch.size, step = steps.begin + row / batch.size;
                  const int64_t length = safe_length(batch, b);
                  if (step >= length) return nullptr;
                  return batch.at(tensor, b, reversed ? length - 1 - step : step);
                });
}

void multiply(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate) {
  if (!accumulate || !is_half(a.format)) return runtime::prepare_product(out, a, b, accumulate)();
  const Operand product(Format::kFloat32, out.rows, out.columns);
  const Matrix term = product;
  multiply(term, a, b);
  each_cell(out.rows, out.columns, [=] __device__(int64_t row, int64_t column) {
    static_cast<float*>(Operand::row(out, row))[column] +=
        static_cast<float*>(Operand::row(term, row))[column];
  });
}

}  // namespace torch_ext::cuda
