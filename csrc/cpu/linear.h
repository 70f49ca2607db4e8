// Threaded products over all the steps of a batch: a linear map, and the gradients of its weights.
#pragma once

#include <functional>

#include "cpu/gemm.h"
#include "cpu/jobs.h"
#include "cpu/scratch.h"

namespace torch_ext::cpu {

// Finds row i of a matrix. It is asked once per row, which is cheap beside the product.
template <class T>
using RowAt = std::function<T*(int64_t)>;

template <class T>
struct RowMatrix {
  RowAt<T> row;
  int64_t width;
};

// out = in weight^T, with weight as [out.width, in.width]. Only this one may come packed.
template <class T>
void apply_weight(Precision precision, int64_t rows, const RowMatrix<const T>& in, const T* weight,
                  const RowMatrix<T>& out);

inline int threads_for_product(Format format, int64_t rows, int64_t columns, int64_t depth) {
  return threads_for(double(rows) * columns * depth / values_per_word(format), kMultiplyAddGrain);
}

// A weight[depth][width], for the gradient of the `rows` in all that it was applied to.
template <class T>
struct Transposed {
  // `crew` packs it, if there are enough rows to repay that.
  Transposed(Crew crew, Precision precision, int64_t rows, const void* weight, int64_t depth,
             int64_t width);

  const void* weight;
  std::shared_ptr<Operand<T>> packed;
  Scratch<T> memory;
};

template <class T>
struct GradientTerm {
  RowMatrix<const T> d_out;
  const Transposed<T>* weight;
};

// d_in (+)= the sum of each term's d_out weight. The terms must last until the jobs have run.
template <class T>
void input_gradient(Crew crew, int64_t rows, const GradientTerm<T>* terms, int count,
                    const RowMatrix<T>& d_in, bool accumulate);

// d_weight (+)= d_out^T in.
template <class T>
void weight_gradient(Crew crew, Precision precision, int64_t rows, const RowMatrix<const T>& d_out,
                     const RowMatrix<const T>& in, T* d_weight, bool accumulate);

// The same at once, on the calling thread, for some `rows` and some of d_out's `units`.
template <class T>
void add_weight_gradient(Format format, Range rows, Range units, const RowMatrix<const T>& d_out,
                         const RowMatrix<const T>& in, T* d_weight, bool accumulate);

}  // namespace torch_ext::cpu
