#include "core/broadcast.h"

#include "cuda/sums.h"
#include "cuda/words.h"

namespace torch_ext::cuda {
namespace {

// The output is `units` runs of `unit_bytes` from the input, found by `outer`, in bytes.
template <class Word>
void copy_units(const BroadcastDims& outer, int64_t units, int64_t unit_bytes, const char* input,
                char* output) {
  each_cell(units, unit_bytes / sizeof(Word), [=] __device__(int64_t unit, int64_t word) {
    int64_t offset = 0, rest = unit;
    for (const BroadcastDim& dim : outer) {
      offset += rest % dim.size * dim.stride;
      rest /= dim.size;
    }
    reinterpret_cast<Word*>(output + unit * unit_bytes)[word] =
        reinterpret_cast<const Word*>(input + offset)[word];
  });
}

}  // namespace
}  // namespace torch_ext::cuda

namespace torch_ext::backend {

void broadcast(const BroadcastDims& dims, int64_t element_bytes, const char* input, char* output) {
  int64_t unit_bytes = element_bytes, units = 1;
  BroadcastDims outer;
  for (const BroadcastDim& dim : dims) {
    if (&dim == dims.begin() && dim.stride != 0) {
      unit_bytes *= dim.size;
    } else {
      outer.add({dim.size, dim.stride * element_bytes});
      units *= dim.size;
    }
  }
  cuda::with_word(
      [&](auto word) { cuda::copy_units<decltype(word)>(outer, units, unit_bytes, input, output); },
      unit_bytes, input, output);
}

template <class T>
void sum_middle(const T* input, int64_t outer, int64_t count, int64_t inner, T* output) {
  const auto term = [=] __device__(int64_t row, int64_t column) {
    return input[(column / inner * count + row) * inner + column % inner];
  };
  cuda::column_sums(count, outer * inner, inner, term, output);
}

template void sum_middle(const float*, int64_t, int64_t, int64_t, float*);
template void sum_middle(const double*, int64_t, int64_t, int64_t, double*);

}  // namespace torch_ext::backend
