// Where a sequence's rows lie. Working that out for every batch form at every step would take more
// instructions than the cell does, so a job does it once, and keeps the result in shared memory.
#pragma once

#include "cuda/loop.h"

namespace torch_ext::cuda::resident {

// Row `index` of an array, where `index` counts as in Batch::at.
template <class U>
struct Line {
  U* first;  // may be null
  int64_t stride;

  TE_DEVICE U* operator[](int64_t index) const { return in_global_memory(first + index * stride); }
};

struct alignas(16) Rows {
  Line<float> record, gradient;
  Line<const float> sums;         // by step instead, within a window
  Line<char> states[kMaxStates];  // the results at each step, or their gradients
  Line<const std::uint8_t> reset, zoneout;
};

// For a sequence that has the launch's first step.
template <class Loop>
TE_DEVICE void locate(const Loop& loop, const Sequence& own, Rows& rows) {
  const Recurrence<float>& call = loop.call;
  const Batch& batch = call.batch;
  const int64_t rows_per_step = batch.dense() && !batch.batch_first ? batch.size : 1;
  const auto state_line = [&](const auto& tensor, int part) -> Line<char> {
    return {const_cast<char*>(call.step_row(tensor, part, own.direction, own.b, 0)),
            tensor.step_stride};
  };
  rows.record = {call.saved ? loop.record(own, 0) : nullptr,
                 rows_per_step * call.plan.record_width};
  const bool* reset = call.reset.data ? batch.at(call.reset, own.b, 0) : nullptr;
  rows.reset = {reinterpret_cast<const std::uint8_t*>(reset), call.reset.step_stride};
  rows.zoneout = {call.zoneout_row(own.direction, own.b, 0), call.zoneout.step_stride};
  if constexpr (Loop::kBackward) {
    rows.gradient = {loop.gradient(own, 0), rows_per_step * call.plan.gradient_width};
    unroll<kMaxStates>(
        [&](auto part) { rows.states[part] = state_line(loop.io.d_outputs[part], part); });
  } else {
    // The step at which the index is zero. A time is a step, and the other way round.
    const int64_t step = loop.carried ? loop.steps.begin : loop.time(own, 0);
    rows.sums = {loop.sums_row(own, step),
                 (loop.carried ? batch.size : rows_per_step) * loop.sums_stride};
    unroll<kMaxStates>(
        [&](auto part) { rows.states[part] = state_line(loop.io.outputs[part], part); });
  }
}

}  // namespace torch_ext::cuda::resident
