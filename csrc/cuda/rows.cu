#include "cuda/rows.h"

#include "cuda/block.h"

namespace torch_ext::cuda {
namespace {

// The last of `count` rising starts that is at most `row`, or else the first.
TE_DEVICE int64_t last_start(const int64_t* starts, int64_t count, int64_t row) {
  int64_t low = 0, high = count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (starts[middle] <= row ? low : high) = middle;
  }
  return low;
}

TE_DEVICE Place locate(const Batch& batch, int64_t row) {
  if (batch.offsets) {
    const int64_t b = last_start(batch.offsets, batch.size, row);
    return {b, row - batch.offsets[b]};
  }
  if (batch.step_offsets) {
    const int64_t t = last_start(batch.step_offsets, batch.steps, row);
    return {row - batch.step_offsets[t], t};
  }
  if (batch.batch_first) return {row / batch.steps, row % batch.steps};
  return {row % batch.size, row / batch.size};
}

template <class T>
void gather(const Batch& batch, const Steps<const T>& tensor, int64_t width, T* matrix) {
  const runtime::Buffer<Place> table = locate_rows(batch);
  const Place* places = table.data();
  each_cell(batch.rows, width, [=] __device__(int64_t row, int64_t column) {
    const Place at = places[row];
    matrix[row * width + column] = at.live() ? batch.at(tensor, at.b, at.t)[column] : T(0);
  });
}

}  // namespace

void check_lengths(const Batch& batch) {
  if (batch.full() || batch.step_offsets) return;
  each_cell(1, batch.size, [=] __device__(int64_t, int64_t b) {
    assert(batch.valid(b) && "lengths and offsets must lie within the input's steps");
  });
}

int64_t longest_length(const Batch& batch) {
  if (!batch.offsets) return batch.steps;
  const runtime::Buffer<int64_t> buffer(1);
  int64_t* result = buffer.data();
  launch(1, 1, 0, [=] __device__() {
    int64_t longest = 0;
    for (int64_t b = threadIdx.x; b < batch.size; b += kThreads) {
      longest = greater(longest, safe_length(batch, b));
    }
    longest = reduce(longest, kThreads, Greater{});
    if (threadIdx.x == 0) *result = longest;
  });
  return read_back(result);
}

runtime::Buffer<Place> locate_rows(const Batch& batch) {
  const runtime::Buffer<Place> table(batch.rows);
  Place* places = table.data();
  each_cell(1, batch.rows, [=] __device__(int64_t, int64_t row) {
    const Place at = locate(batch, row);
    const bool live = at.b < batch.size && at.t >= 0 && at.t < safe_length(batch, at.b);
    places[row] = live ? at : Place{-1, 0};
  });
  return table;
}

template <class T>
LiveMatrix<T>::LiveMatrix(const Batch& batch, const Steps<const T>& tensor, int64_t width)
    : matrix_{tensor.data, batch.rows, width, greater(1, width)} {
  const Steps<const T> plain = as_steps(batch, tensor.data, width);
  const bool unpadded = batch.full() || batch.step_offsets;
  if (unpadded && tensor.sequence_stride == plain.sequence_stride &&
      tensor.step_stride == plain.step_stride) {
    return;
  }
  copy_ = runtime::Buffer<T>(batch.rows * width);
  gather(batch, tensor, width, copy_.data());
  matrix_.data = copy_.data();
}

template class LiveMatrix<float>;
template class LiveMatrix<double>;

}  // namespace torch_ext::cuda
