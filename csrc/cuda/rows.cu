#include "cuda/rows.h"

#include <algorithm>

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

TE_DEVICE Position locate(const Batch& batch, int64_t row) {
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

}  // namespace

void check_lengths(const Batch& batch) {
  if (!batch.may_have_padding() || (batch.dense() && batch.host_lengths)) return;
  each_cell(1, batch.size, [=] __device__(int64_t, int64_t b) {
    assert(batch.valid(b) && "lengths and offsets must lie within the input's steps");
  });
}

int64_t longest_length(const Batch& batch) {
  if (batch.size == 0) return 0;
  if (batch.host_lengths)
    return *std::max_element(batch.host_lengths, batch.host_lengths + batch.size);
  if (!batch.offsets || batch.steps_are_tight) return batch.steps;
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

runtime::Buffer<Position> locate_rows(const Batch& batch) {
  const runtime::Buffer<Position> table(batch.rows);
  Position* positions = table.data();
  each_cell(1, batch.rows, [=] __device__(int64_t, int64_t row) {
    const Position at = locate(batch, row);
    const bool live = at.b < batch.size && at.t >= 0 && at.t < safe_length(batch, at.b);
    positions[row] = live ? at : Position{-1, 0};
  });
  return table;
}

runtime::Buffer<int64_t> rank_by_length(const Batch& batch) {
  const runtime::Buffer<int64_t> table(batch.size);
  int64_t* ranks = table.data();
  each_cell(1, batch.size, [=] __device__(int64_t, int64_t b) {
    const int64_t own = batch.length(b);
    int64_t rank = 0;
    for (int64_t other = 0; other < batch.size; ++other) {
      rank += batch.length(other) > own || (batch.length(other) == own && other < b);
    }
    ranks[b] = rank;
  });
  return table;
}

}  // namespace torch_ext::cuda
