// The calls from ops/ into a backend's kernels between masked and jagged rows.
#pragma once

#include "core/batch.h"

namespace torch_ext {

struct MaskCounts {
  int64_t total = 0, shortest = 0, longest = 0;
};

// Sequence b's jagged rows are the rows (b, t) of a padded tensor where mask[b, t] is set.
struct Masking {
  Batch jagged;
  const unsigned char* mask;  // [jagged.size, steps]
  int64_t steps;
  int64_t row_bytes;

  TE_INLINE bool matches(int64_t b, int64_t count) const {
    return jagged.valid(b) && jagged.length(b) == count;
  }

  // The jagged rows that no sequence owns: the gap before sequence b, for b up to jagged.size.
  TE_INLINE Range gap_before(int64_t b) const {
    return {b == 0 ? 0 : jagged.offsets[b - 1] + jagged.length(b - 1),
            b == jagged.size ? jagged.rows : jagged.offsets[b]};
  }
};

namespace backend {

// Fills batch + 1 offsets.
MaskCounts mask_offsets(const unsigned char* mask, int64_t batch, int64_t steps, int64_t* offsets);

// Gaps become zero. The padded strides are in bytes.
void mask_pack(const Masking& call, const Steps<const char>& padded, char* values);

// `padded` is contiguous. Its other rows repeat the element `padding`, or zero if that is null.
void mask_unpack(const Masking& call, const char* values, const char* padding,
                 int64_t element_bytes, char* padded);

}  // namespace backend
}  // namespace torch_ext
