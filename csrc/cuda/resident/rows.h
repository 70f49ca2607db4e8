// Where a step's rows lie. Working that out for every batch form takes more instructions than the
// cell does, and loads that the step would wait for. So a sequence's threads each do it for another
// step, and keep the results in a table in shared memory.
#pragma once

#include "cuda/loop.h"

namespace torch_ext::cuda::resident {

constexpr int kTableSteps = 32;

// A pointer is null if the call has no such array, or the sequence no such step.
template <int kOutputs>
struct StepRows {
  float* record;
  union {
    const float* sums;  // forward
    float* gradient;    // backward
  };
  char* outputs[kOutputs];  // the states as results, or their gradients
  const std::uint8_t* zoneout;
  int cut;  // whether the state restarts before this step of the forward pass

  template <class Loop>
  static TE_DEVICE StepRows of(const Loop& loop, const Sequence& own, int step) {
    StepRows rows{};
    if (!loop.has(own, step)) return rows;
    const Recurrence<float>& call = loop.call;
    const int64_t t = loop.time(own, step);
    const auto locate_outputs = [&](const auto& tensors) {
      unroll<kOutputs>([&](auto part) {
        rows.outputs[part] =
            const_cast<char*>(call.step_row(tensors[part], part, own.direction, own.b, t));
      });
    };
    if constexpr (Loop::kBackward) {
      rows.gradient = loop.gradient(own, t);
      locate_outputs(loop.io.d_outputs);
    } else {
      rows.sums = loop.sums_row(own, step);
      locate_outputs(loop.io.outputs);
    }
    if (call.saved) rows.record = loop.record(own, t);
    rows.zoneout = call.zoneout_row(own.direction, own.b, t);
    rows.cut = loop.cut_before(own, t);
    return rows;
  }
};

}  // namespace torch_ext::cuda::resident
