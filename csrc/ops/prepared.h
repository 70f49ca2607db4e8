// A frozen layer whose weights and options have been checked, kept for later calls.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/recurrent.h"
#include "ops/sequence_call.h"

namespace torch_ext {

// A dense batch.
struct StackCall {
  Batch batch;
  Steps<const float> input;
  Steps<float> output;
  States<const void> initial;
  States<void> final;
  const void* weights[2 * kMaxSlots];  // found anew, since sharing a tensor moves its memory
};

struct PreparedLayer {
  int64_t output_size = 0;
  int directions = 0;  // zero if the states have no such dim
  std::vector<int64_t> state_widths;
  std::function<void(const StackCall&)> run;
};

// Appends the layer that was prepared from these arguments to the stack of the caller's number.
void add_to_stack(int64_t number, PreparedLayer layer, const SequenceArguments& arguments);

template <class Byte, class Float>
Steps<Byte> in_bytes(const Steps<Float>& steps) {
  constexpr int64_t kSize = sizeof(Float);
  return {reinterpret_cast<Byte*>(steps.data), steps.sequence_stride * kSize,
          steps.step_stride * kSize};
}

template <class Cell>
PreparedLayer prepare(const Recurrence<float>& blank, const Cell (&cells)[2], int weight_count) {
  TE_CHECK(blank.plan.outputs == 1 && !blank.dropout && !blank.zoneout.data,
           "a stack's layer must have one output and no masks");
  const int slots = weight_count / blank.directions;
  PreparedLayer layer{blank.directions * blank.plan.states[0].width, blank.directions};
  for (const StatePart& part : blank.plan.states) layer.state_widths.push_back(part.width);
  layer.run = [blank, cells, slots](const StackCall& call) {
    Recurrence<float> recurrence = blank;
    recurrence.batch = call.batch;
    recurrence.input = in_bytes<const char>(call.input);
    for (int d = 0; d < blank.directions; ++d) {
      std::copy_n(call.weights + d * slots, slots, recurrence.weights[d]);
    }
    backend::recurrent_forward(recurrence, cells,
                               {call.initial, {}, call.final, {in_bytes<char>(call.output)}});
  };
  return layer;
}

}  // namespace torch_ext
