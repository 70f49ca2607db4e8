// Threaded products over all the steps of a batch: a linear map, and the gradients of its weights.
#pragma once

#include <functional>

#include "cpu/gemm.h"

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

// d_in (+)= d_out weight.
template <class T>
void apply_transposed(Precision precision, int64_t rows, const RowMatrix<const T>& d_out,
                      const T* weight, const RowMatrix<T>& d_in, bool accumulate);

// d_weight (+)= d_out^T in.
template <class T>
void weight_gradient(Precision precision, int64_t rows, const RowMatrix<const T>& d_out,
                     const RowMatrix<const T>& in, T* d_weight, bool accumulate);

// The same on the calling thread, for some `rows` and some of d_out's `units`.
template <class T>
void add_weight_gradient(Format format, Range rows, Range units, const RowMatrix<const T>& d_out,
                         const RowMatrix<const T>& in, T* d_weight, bool accumulate);

}  // namespace torch_ext::cpu
