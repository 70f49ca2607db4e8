// Threaded products over all the steps of a batch: a linear map, and the gradients of its weights.
#pragma once

#include <functional>

#include "cpu/gemm.h"

namespace torch_ext::cpu {

// Finds row i of a tall matrix. It is asked once per row, which is cheap beside the product.
template <class T>
using RowAt = std::function<T*(int64_t)>;

template <class T>
struct Tall {
  RowAt<T> row;
  int64_t width;
};

// out = in weight^T, with weight as [out.width, in.width].
template <class T>
void apply_weight(int64_t rows, const Tall<const T>& in, const T* weight, const Tall<T>& out);

// d_in (+)= d_out weight.
template <class T>
void apply_transposed(int64_t rows, const Tall<const T>& d_out, const T* weight,
                      const Tall<T>& d_in, bool accumulate);

// d_weight = d_out^T in.
template <class T>
void weight_gradient(int64_t rows, const Tall<const T>& d_out, const Tall<const T>& in,
                     T* d_weight);

// Sums `width` numbers over [0, count): add(range, sums) adds one range's terms to zeroed sums.
// The ranges' results are combined in a fixed order.
template <class T>
void parallel_sum(int64_t count, int threads, int64_t width, T* total,
                  const std::function<void(Range, T*)>& add);

// sums = the column sums of values, times factors where those are not null.
template <class T>
void column_sums(int64_t rows, int64_t width, const T* values, int64_t value_stride,
                 const T* factors, int64_t factor_stride, T* sums);

}  // namespace torch_ext::cpu
