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

struct Batch {
  int64_t size = 0;   // sequences
  int64_t steps = 0;  // no sequence is longer
  int64_t rows = 0;   // steps that the tensors have room for, padding included
  const int64_t* lengths = nullptr;
  const int64_t* offsets = nullptr;       // jagged: where each sequence starts, and the end
  const int64_t* step_offsets = nullptr;  // packed: where each step starts
  bool batch_first = false;               // the order of a dense batch's rows in fresh results

  TE_INLINE bool dense() const { return !offsets && !step_offsets; }
  TE_INLINE bool full() const { return !lengths && !offsets; }

  TE_INLINE int64_t length(int64_t b) const {
    return lengths ? lengths[b] : offsets ? offsets[b + 1] - offsets[b] : steps;
  }

  // The longest that sequence b may be; negative when its offsets are out of order or range.
  TE_INLINE int64_t room(int64_t b) const {
    if (!offsets) return steps;
    const int64_t begin = offsets[b], end = offsets[b + 1];
    return 0 <= begin && begin <= end && end <= rows ? end - begin : -1;
  }

  TE_INLINE bool valid(int64_t b) const {
    return room(b) >= 0 && length(b) >= 0 && length(b) <= room(b);
  }

  template <class T>
  TE_INLINE T* at(const Steps<T>& tensor, int64_t b, int64_t t) const {
    return tensor.data + (offsets ? offsets[b] : b) * tensor.sequence_stride +
           (step_offsets ? step_offsets[t] : t) * tensor.step_stride;
  }
};

}  // namespace torch_ext
