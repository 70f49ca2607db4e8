// Where a sequence's rows lie. Working that out for every batch form at every step would take more
// instructions than the cell does, so a job does it once, and keeps the result in shared memory.
#pragma once

#include "cuda/walk.h"

namespace torch_ext::cuda::resident {

// Row `step` of an array, where `step` counts as in Batch::at.
template <class U>
struct Line {
  U* first;  // may be null
  int64_t stride;

  TE_DEVICE U* operator[](int64_t step) const { return in_global_memory(first + step * stride); }
};

struct alignas(16) Rows {
  Line<float> record, gradient;
  Line<const float> sums;         // by visit instead, within a window
  Line<char> states[kMaxStates];  // the results at each step, or their gradients
  Line<const std::uint8_t> reset, zoneout;
};

// For a walker that has the launch's first visit.
template <class Walk>
TE_DEVICE void locate(const Walk& walk, const Walker& own, Rows& rows) {
  const Recurrence<float>& call = walk.call;
  const Batch& batch = call.batch;
  const int64_t rows_per_step = batch.dense() && !batch.batch_first ? batch.size : 1;
  const auto state_line = [&](const auto& tensor, int part) -> Line<char> {
    return {const_cast<char*>(call.step_row(tensor, part, own.direction, own.b, 0)),
            tensor.step_stride};
  };
  rows.record = {call.saved ? walk.record(own, 0) : nullptr,
                 rows_per_step * call.plan.record_width};
  const bool* reset = call.reset.data ? batch.at(call.reset, own.b, 0) : nullptr;
  rows.reset = {reinterpret_cast<const std::uint8_t*>(reset), call.reset.step_stride};
  rows.zoneout = {call.zoneout_row(own.direction, own.b, 0), call.zoneout.step_stride};
  if constexpr (Walk::kBackward) {
    rows.gradient = {walk.gradient(own, 0), rows_per_step * call.plan.gradient_width};
    unroll<kMaxStates>(
        [&](auto part) { rows.states[part] = state_line(walk.io.d_outputs[part], part); });
  } else {
    // The visit at which the index is zero. A time is a visit, and the other way round.
    const int64_t visit = walk.carried ? walk.visits.begin : walk.time(own, 0);
    rows.sums = {walk.sums_row(own, visit),
                 (walk.carried ? batch.size : rows_per_step) * walk.sums_stride};
    unroll<kMaxStates>(
        [&](auto part) { rows.states[part] = state_line(walk.io.outputs[part], part); });
  }
}

}  // namespace torch_ext::cuda::resident
