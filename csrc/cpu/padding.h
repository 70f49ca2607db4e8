#pragma once

#include "core/batch.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {

// Zeroes the rows of a fresh result that belong to no sequence. Call it before writing the others.
template <class T>
void clear_padding(const Batch& batch, int64_t live_rows, const Steps<T>& result, int64_t width) {
  if (!result.data || live_rows == batch.rows) return;
  if (!batch.dense()) return zero(result.data, {0, batch.rows * width});
  const int threads = threads_for(double(batch.rows - live_rows) * width * sizeof(T), kByteGrain);
  parallel_ranges(batch.size, threads, [&](Range sequences) {
    for (int64_t b = sequences.begin; b < sequences.end; ++b) {
      for (int64_t t = batch.length(b); t < batch.steps; ++t) {
        zero(batch.at(result, b, t), {0, width});
      }
    }
  });
}

}  // namespace torch_ext::cpu
