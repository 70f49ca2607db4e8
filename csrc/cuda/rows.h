// A batch as a matrix with one row per step, padding included: the host does not know the lengths.
#pragma once

#include "core/batch.h"
#include "cuda/launch.h"

namespace torch_ext::cuda {

// Bad lengths trip check_lengths(). Until that is reported, they count as zero.
TE_DEVICE int64_t safe_length(const Batch& batch, int64_t b) {
  return batch.valid(b) ? batch.length(b) : 0;
}

// A device-side assert, which needs no synchronisation.
void check_lengths(const Batch& batch);

// A bound on the lengths. Only a jagged batch whose longest is unknown costs a synchronisation.
int64_t longest_length(const Batch& batch);

// Each sequence's place when they are ordered longest first.
runtime::Buffer<int64_t> rank_by_length(const Batch& batch);

// A contiguous matrix in the order of the ops' results.
template <class T>
TE_INLINE Steps<T> as_steps(const Batch& batch, T* data, int64_t width) {
  if (!batch.dense()) return {data, width, width};
  if (batch.batch_first) return {data, batch.steps * width, width};
  return {data, width, batch.size * width};
}

struct Position {
  int64_t b, t;
  TE_INLINE bool live() const { return b >= 0; }
};

// Which step of which sequence each row holds.
runtime::Buffer<Position> locate_rows(const Batch& batch);

}  // namespace torch_ext::cuda
