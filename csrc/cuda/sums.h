// Sums down the columns of a matrix. Their order depends on the sizes alone, so the bits repeat.
#pragma once

#include "core/summands.h"
#include "cuda/launch.h"

namespace torch_ext::cuda {

template <class T>
struct SummandAt {
  Summands<T> terms;

  TE_DEVICE T operator()(int64_t row, int64_t column) const {
    const T value = terms.values[row * terms.stride + column];
    return terms.factors ? value * terms.factors[row * terms.factor_stride + column] : value;
  }
};

// A block sums `across` columns over one of gridDim.y parts of the rows.
template <class T, class Term>
struct ColumnSums {
  Term term;
  int64_t rows, columns;
  int across;
  T* sums;  // [parts, columns]

  TE_DEVICE void operator()() const {
    const int thread = threadIdx.x;
    const int64_t column = int64_t(blockIdx.x) * across + thread % across;
    const Range part = split(rows, blockIdx.y, gridDim.y);
    T sum = 0;
    if (column < columns) {
#pragma unroll 8
      for (int64_t row = part.begin + thread / across; row < part.end; row += kThreads / across) {
        sum += term(row, column);
      }
    }
    T* partial = shared_memory<T>();
    for (int half = kThreads / 2; half >= across; half /= 2) {
      if (thread >= half && thread < 2 * half) partial[thread] = sum;
      __syncthreads();
      if (thread < half) sum += partial[thread + half];
    }
    if (thread < across && column < columns) sums[blockIdx.y * columns + column] = sum;
  }
};

// sums[column] = the sum of term(row, column). `adjacent` columns lie side by side in memory.
template <class T, class Term>
void column_sums(int64_t rows, int64_t columns, int64_t adjacent, const Term& term, T* sums) {
  constexpr int64_t kTermsPerThread = 32, kMostParts = 1024, kMostPartials = 1 << 22;
  if (columns == 0) return;
  int across = 1;
  while (across < lesser(adjacent, kWarp) || (across < kThreads && kThreads / across >= 2 * rows)) {
    across *= 2;
  }
  const int64_t wanted = lesser(rows / (kThreads / across * kTermsPerThread), kMostParts);
  const int parts = greater(1, lesser(wanted, kMostPartials / columns));
  const runtime::Buffer<T> partials(parts > 1 ? parts * columns : 0);
  launch(ceil_div(columns, across), parts, kThreads * sizeof(T),
         ColumnSums<T, Term>{term, rows, columns, across, parts > 1 ? partials.data() : sums});
  if (parts > 1) {
    column_sums(parts, columns, columns, SummandAt<T>{{partials.data(), columns}}, sums);
  }
}

template <class T>
void column_sums(const Summands<T>& terms, int64_t rows, int64_t columns, T* sums) {
  column_sums(rows, columns, columns, SummandAt<T>{terms}, sums);
}

}  // namespace torch_ext::cuda
