// One description of dense, padded, jagged and packed batches.
#pragma once

#include "core/common.h"

namespace torch_ext {

// Per-step vectors, contiguous within a step. Jagged and packed data use one stride for both.
template <class T>
struct Steps {
  T* data = nullptr;
  int64_t sequence_stride = 0, step_stride = 0;
};

// Steps of the stored type, which is known only at run time, have strides in bytes.
template <class T, class Byte>
TE_INLINE Steps<T> typed(const Steps<Byte>& stored) {
  constexpr int64_t kSize = sizeof(T);
  return {reinterpret_cast<T*>(stored.data), stored.sequence_stride / kSize,
          stored.step_stride / kSize};
}

struct Batch {
  int64_t size = 0;   // sequences
  int64_t steps = 0;  // no sequence is longer
  int64_t rows = 0;   // steps that the tensors have room for, padding included
  const int64_t* lengths = nullptr;
  const int64_t* offsets = nullptr;       // jagged: where each sequence starts, and the end
  const int64_t* step_offsets = nullptr;  // packed: where each step starts
  bool batch_first = false;               // the order of a dense batch's rows in fresh results
  bool steps_are_tight = false;  // jagged: whether `steps` is the longest length, not just the rows
  const int64_t* host_lengths = nullptr;  // the same as `lengths`, where the host has them

  TE_INLINE bool dense() const { return !offsets && !step_offsets; }
  TE_INLINE bool full() const { return !lengths && !offsets; }
  TE_INLINE bool may_have_padding() const { return !full() && !step_offsets; }

  TE_INLINE int64_t length(int64_t b) const {
    return lengths ? lengths[b] : offsets ? offsets[b + 1] - offsets[b] : steps;
  }

  // The longest that sequence b may be; negative when its offsets are out of order or range.
  TE_INLINE int64_t room(int64_t b) const {
    if (!offsets) return steps;
    const int64_t begin = offsets[b], end = offsets[b + 1];
    return 0 <= begin && begin <= end && end <= rows ? lesser(end - begin, steps) : -1;
  }

  TE_INLINE bool valid(int64_t b) const {
    return room(b) >= 0 && length(b) >= 0 && length(b) <= room(b);
  }

  // The number of a step's row in a fresh result.
  TE_INLINE int64_t row(int64_t b, int64_t t) const {
    if (dense()) return batch_first ? b * steps + t : t * size + b;
    return offsets ? offsets[b] + t : step_offsets[t] + b;
  }

  template <class T>
  TE_INLINE T* at(const Steps<T>& tensor, int64_t b, int64_t t) const {
    return tensor.data + (offsets ? offsets[b] : b) * tensor.sequence_stride +
           (step_offsets ? step_offsets[t] : t) * tensor.step_stride;
  }
};

}  // namespace torch_ext
