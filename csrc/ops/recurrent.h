// The part of an op that is the same for every recurrent cell.
#pragma once

#include "core/recurrent.h"
#include "ops/sequence_call.h"

namespace torch_ext {

// DirectML's numbering.
class Directions {
 public:
  explicit Directions(int64_t code) : code_(code) {
    TE_CHECK(code >= 0 && code <= 2,
             "direction must be 0 (forward), 1 (backward) or 2 (bidirectional), got ", code);
  }
  int count() const { return code_ == 2 ? 2 : 1; }
  bool starts_reversed() const { return code_ == 1; }
  const char* prefix(int direction) const {
    return direction == 1 || starts_reversed() ? "backward " : "forward ";
  }

 private:
  int64_t code_;
};

// make_cell(direction) checks that direction's weights and returns its cell. `weights` has the same
// number of slots per direction, in the order of enum Weight.
template <class MakeCell>
void run_recurrent(SequenceCall& call, Directions directions, bool final_only,
                   std::initializer_list<const char*> state_names, const MakeCell& make_cell) {
  using Cell = decltype(make_cell(0));
  using T = typename Cell::Scalar;
  const OptionalTensors &weights = call.arguments.weights, &states = call.arguments.states;
  const size_t slots = weights.size() / directions.count();
  for (size_t slot = 0; slots + slot < weights.size(); ++slot) {
    TE_CHECK(weights[slot].has_value() == weights[slots + slot].has_value(),
             "weights must give the same tensors for both directions, but slot ", slot, " differs");
  }

  Recurrence<Cell> recurrence;
  recurrence.directions = directions.count();
  recurrence.starts_reversed = directions.starts_reversed();
  for (int d = 0; d < directions.count(); ++d) recurrence.cells[d] = make_cell(d);
  const Plan& plan = recurrence.plan = recurrence.cells[0].plan(call.input_size());
  recurrence.batch = call.batch();
  recurrence.input = call.input<T>();
  recurrence.reset = call.reset();
  recurrence.saved = call.saved<T>({directions.count(), call.batch().rows, plan.record_width});

  const int64_t width = final_only ? 0 : directions.count() * plan.outputs;
  const int64_t state_shapes[2][3] = {{directions.count(), call.batch().size, plan.outputs},
                                      {directions.count(), call.batch().size, plan.cells}};
  constexpr const char* kStateMeaning = "directions, batch, size";
  States<const T> initial;
  for (size_t part = 0; part < states.size(); ++part) {
    initial.part[part] =
        call.values<T>(states[part], state_names.begin()[part], state_shapes[part], kStateMeaning);
  }

  if (!call.backward) {
    RecurrentForward<T> io{initial, {}, call.sequence_result<T>(width)};
    if (final_only) io.output = {};
    for (size_t part = 0; part < states.size(); ++part) {
      io.final.part[part] = call.result<T>(state_shapes[part]);
    }
    if (call.batch().size > 0 || call.batch().rows > 0) backend::recurrent_forward(recurrence, io);
    return;
  }

  RecurrentBackward<T> io;
  if (!final_only) io.d_output = call.output_gradient<T>(width);
  if (call.backward->wants_input) io.d_input = call.sequence_result<T>(call.input_size());
  for (size_t i = 0; call.backward->wants_weights && i < weights.size(); ++i) {
    if (weights[i]) io.d_weights[i / slots][i % slots] = call.result<T>(weights[i]->sizes());
  }
  for (size_t part = 0; part < states.size(); ++part) {
    io.d_final.part[part] = call.values<T>(call.backward->grads[1 + part], "a state's gradient",
                                           state_shapes[part], kStateMeaning);
    if (states[part]) io.d_initial.part[part] = call.result<T>(state_shapes[part]);
  }
  backend::recurrent_backward(recurrence, io);
}

}  // namespace torch_ext
