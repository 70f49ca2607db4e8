// The instructions that run on all the rows of some steps at once: products and their matrices'
// gradients, which are PyTorch's GEMMs, and the gradients of lookup tables.
#pragma once

#include "cuda/matrices.h"
#include "cuda/program/routine.h"
#include "program/arithmetic.h"

namespace torch_ext::cuda::interpreter {

// An operand in the rows of some steps, numbered [step][sequence].
template <class T>
struct RowValues {
  Batch batch;
  Range steps;
  const T* data;
  int64_t sequence_stride, step_stride;

  TE_INLINE int64_t rows() const { return steps.size() * batch.size; }

  // Null for a row of padding, which holds anything.
  TE_DEVICE const T* operator[](int64_t row) const {
    const int64_t step = row / batch.size, b = row - step * batch.size;
    if (steps.begin + step >= safe_length(batch, b)) return nullptr;
    return data + step * step_stride + b * sequence_stride;
  }

  // Whether one stride leads through `lines` lines of each row.
  bool is_matrix(int64_t lines, int64_t line_stride, int64_t columns) const {
    return (steps.size() == 1 || step_stride == batch.size * sequence_stride) &&
           (lines == 1 ? sequence_stride >= columns
                       : sequence_stride == lines * line_stride && line_stride >= columns);
  }

  Matrix as_matrix(int64_t lines, int64_t line_stride, int64_t columns) const {
    return {data, kFormatOf<T>, rows() * lines, columns,
            lines == 1 ? sequence_stride : line_stride};
  }
};

// A copy only if need be. In a copy, the rows of padding are zero.
template <class T>
Operand gemm_operand(const RowValues<T>& values, int64_t lines, int64_t line_stride,
                     int64_t columns, Format format, bool clears_padding) {
  if (format == kFormatOf<T> && !clears_padding && values.is_matrix(lines, line_stride, columns)) {
    return Operand(values.as_matrix(lines, line_stride, columns));
  }
  const Operand copy(format, values.rows() * lines, columns);
  const Matrix to = copy;
  each_cell(to.rows, columns, [=] __device__(int64_t line, int64_t column) {
    const T* row = values[line / lines];
    store_as<T>(Operand::row(to, line), column, format,
                row ? row[line % lines * line_stride + column] : 0);
  });
  return copy;
}

// In that format and with aligned lines, which run the same way as the given ones.
template <class T>
Operand gemm_matrix(const Matrix& matrix, Format format) {
  const bool by_column = matrix.row_stride == 1 && matrix.column_stride != 1;
  const Matrix from = by_column ? matrix.transposed() : matrix;
  const bool aligned = (std::uintptr_t(from.data) | from.row_stride * sizeof(T)) % 16 == 0;
  if (format == from.format && aligned && from.column_stride == 1 &&
      from.row_stride >= from.columns) {
    return Operand(matrix);
  }
  Operand copy(format, from.rows, from.columns);
  const Matrix to = copy;
  each_cell(to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
    const T* values = static_cast<const T*>(from.data);
    store_as(Operand::row(to, row), column, format,
             values[row * from.row_stride + column * from.column_stride]);
  });
  if (by_column) static_cast<Matrix&>(copy) = to.transposed();
  return copy;
}

// A thread has one column of every kClasses-th line of the table, and goes through the rows in
// order. So no two add to the same place, and the bits repeat.
template <class T>
void add_to_table(const program::Instruction& put, const RowValues<T>& values,
                  const RowValues<T>& indices, T* table) {
  constexpr int64_t kClasses = 128;
  each_cell(
      lesser(kClasses, put.loops.depth), put.loops.inner, [=] __device__(int64_t own, int64_t i) {
        const program::Access &a = put.operands[0], &b = put.operands[1];
        for (int64_t sequence = 0; sequence < values.batch.size; ++sequence) {
          const int64_t end = lesser(values.steps.end, safe_length(values.batch, sequence));
          for (int64_t step = 0; step < end - values.steps.begin; ++step) {
            const T* index =
                indices.data + step * indices.step_stride + sequence * indices.sequence_stride;
            const T* value =
                values.data + step * values.step_stride + sequence * values.sequence_stride;
            for (int64_t o = 0; o < put.loops.outer; ++o) {
              const int64_t line = program::safe_index(index[o * b.strides[0]], put.loops.depth);
              if (line % kClasses != own) continue;
              table[line * put.loops.inner + i] += value[o * a.strides[0] + i * a.strides[2]];
            }
          }
        }
      });
}

template <class T>
class HeavyStages {
 public:
  HeavyStages(const Batch& batch, const Memory& memory, Precision precision)
      : batch_(batch), memory_(memory), format_(gemm_precision(precision).operand) {}

  // A product's third operand must be absent or its result. Its matrix has its values by now.
  Stage stage(const program::Instruction& code) {
    if (code.op == Op::kProduct) {
      auto found = matrices_.find(matrix_key(code));
      if (found == matrices_.end()) {
        const Operand matrix = gemm_matrix<T>(matrix_of(code, memory_), format_);
        found = matrices_.emplace(matrix_key(code), matrix).first;
      }
      const Matrix matrix = found->second;
      return
          [this, code, matrix](Range steps, int64_t begin) { product(code, matrix, steps, begin); };
    }
    return [this, code, adds = false](Range steps, int64_t begin) mutable {
      total(code, steps, begin, std::exchange(adds, true));
    };
  }

 private:
  RowValues<T> values(const program::Access& at, Range steps, int64_t window_begin) const {
    const Place& place = memory_[at.buffer];
    const bool by_step = place.rows == Rows::kInWindow || place.rows == Rows::kInRecord;
    return {batch_, steps, reinterpret_cast<T*>(memory_.address(at, steps.begin, window_begin)),
            place.stride, by_step * batch_.size * place.stride};
  }

  void product(const program::Instruction& code, const Matrix& matrix, Range steps,
               int64_t window_begin) const {
    const auto [outer, depth, inner] = code.loops;
    const int64_t a_stride = code.operands[0].strides[0];
    RowValues<T> a = values(code.operands[0], steps, window_begin);
    RowValues<T> result = values(code.result, steps, window_begin);
    const int64_t lines = result.is_matrix(outer, inner, inner) ? outer : 1;
    for (int64_t o = 0; o < outer; o += lines, a.data += a_stride, result.data += inner) {
      multiply(result.as_matrix(lines, inner, inner),
               gemm_operand(a, lines, a_stride, depth, format_, false), matrix,
               code.operands[2].buffer >= 0);
    }
  }

  void total(const program::Instruction& code, Range steps, int64_t window_begin, bool adds) const {
    const auto [outer, depth, inner] = code.loops;
    T* sums = reinterpret_cast<T*>(memory_.address(code.result));
    const auto of = [&](int k) { return values(code.operands[k], steps, window_begin); };
    if (code.op == Op::kPutTotal) {
      if (!adds) zero(sums, depth * inner);
      return add_to_table(code, of(0), of(1), sums);
    }
    const auto operand = [&](int k, int64_t columns) {
      return gemm_operand(of(k), code.loops.depth, code.operands[k].strides[1], columns, format_,
                          !batch_.full());
    };
    const Operand a = operand(0, outer), b = operand(1, inner);
    multiply(matrix_at(sums, outer, inner), a.transposed(), b, adds);
  }

  const Batch& batch_;
  const Memory& memory_;
  const Format format_;
  std::map<MatrixKey, Operand> matrices_;
};

}  // namespace torch_ext::cuda::interpreter
