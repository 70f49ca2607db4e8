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

// A thread takes one column of a few rows, so that it has several loads in flight.
struct CopyKernel {
  static constexpr int kRows = 8;
  FixedList<Copies::Copy, Copies::kMost> list;

  TE_INLINE static int64_t threads(const Matrix& matrix) {
    return ceil_div(matrix.rows, kRows) * matrix.columns;
  }

  TE_DEVICE void operator()() const {
    const Matrix to = list[blockIdx.y].to, from = list[blockIdx.y].from;
    for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < threads(to);
         i += int64_t(gridDim.x) * kThreads) {
      const int64_t first = i / to.columns * kRows, column = i % to.columns;
      const auto copy = [&](auto element, const auto& value_of) {
        decltype(element) elements[kRows] = {};
        const auto* source = static_cast<const decltype(element)*>(from.data) + column;
        unroll<kRows>([&](auto k) {
          if (first + k < to.rows) elements[k] = source[(first + k) * from.row_stride];
        });
        unroll<kRows>([&](auto k) {
          if (first + k >= to.rows) return;
          store_as(const_cast<void*>(to.data), (first + k) * to.row_stride + column, to.format,
                   value_of(elements[k]));
        });
      };
      if (is_half(from.format)) {
        copy(std::uint16_t{}, [&](unsigned bits) { return widen(bits, from.format); });
      } else if (from.format == Format::kFloat64) {
        copy(0., [](double x) { return x; });
      } else {
        copy(0.f, [](float x) { return x; });
      }
    }
  }
};

}  // namespace

void Copies::add(const Matrix& to, const Matrix& from) {
  if (list_.size == kMost) run();
  list_.add({to, from});
}

Operand Copies::converted(const Matrix& matrix, Format format) {
  if (matrix.format == format) return Operand(matrix);
  const Operand copy(format, matrix.rows, matrix.columns);
  add(copy, matrix);
  return copy;
}

void Copies::run() {
  int64_t threads = 0;
  for (const Copy& copy : list_) threads = greater(threads, CopyKernel::threads(copy.to));
  launch(lesser(ceil_div(threads, kThreads), 8 * processors()), list_.size, 0, CopyKernel{list_});
  list_.size = 0;
}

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
  Copies copies;
  const Operand result = copies.converted(matrix, format);
  copies.run();
  return result;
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
  if (!accumulate || a.format == out.format)
    return runtime::prepare_product(out, a, b, accumulate)();
  const Operand product(Format::kFloat32, out.rows, out.columns);
  const Matrix term = product;
  multiply(term, a, b);
  each_cell(out.rows, out.columns, [=] __device__(int64_t row, int64_t column) {
    static_cast<float*>(Operand::row(out, row))[column] +=
        static_cast<float*>(Operand::row(term, row))[column];
  });
}

}  // namespace torch_ext::cuda
