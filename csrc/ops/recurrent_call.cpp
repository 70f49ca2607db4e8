#include "ops/recurrent_call.h"

namespace torch_ext {

template <class T>
RecurrentCall<T>::RecurrentCall(SequenceCall& call, int64_t direction, int64_t operands,
                                CellOutline outline)
    : call_(call), outline_(outline) {
  TE_CHECK(direction >= 0 && direction <= 2,
           "direction must be 0 (forward), 1 (backward) or 2 (bidirectional), got ", direction);
  TE_CHECK(direction == 0 || !call.arguments.one_step, "one step must have direction 0, got ",
           direction);
  recurrence.directions = direction == 2 ? 2 : 1;
  recurrence.starts_reversed = direction == 1;
  recurrence.batch = call.batch();
  if (backend::reads_half_types()) call.keep_half_types();
  recurrence.precision = call.precision(operands);
  call.keep_half_matrices(recurrence.precision);

  const OptionalTensors& weights = call.arguments.weights;
  slots_ = weights.size() / recurrence.directions;
  TE_CHECK(slots_ * recurrence.directions == weights.size() && slots_ >= kCommonSlots &&
               slots_ <= size_t(outline.slots),
           "weights must have ", +kCommonSlots, " to ", outline.slots,
           " entries for each direction, got ", weights.size());
  for (size_t slot = 0; slots_ + slot < weights.size(); ++slot) {
    TE_CHECK(weights[slot].has_value() == weights[slots_ + slot].has_value(),
             "weights must give the same tensors for both directions, but slot ", slot, " differs");
  }
  const int states = call.arguments.states.size();
  TE_CHECK(states == outline.states || states == 2 * outline.states, "states must have ",
           outline.states, " entries, or twice that with the reset states, got ", states);
}

template <class T>
Setup RecurrentCall<T>::setup(int direction) const {
  Setup setup(call_.input_size(), direction, recurrence.directions,
              recurrence.reversed(direction) ? "backward " : "forward ");
  for (size_t slot = 0; slot < slots_; ++slot) {
    setup.shapes[slot] = call_.weight_sizes(direction * slots_ + slot);
  }
  return setup;
}

template <class T>
void RecurrentCall<T>::take_weights(int direction, const Setup& setup) {
  if (direction == 0) recurrence.plan = setup.plan;
  if (call_.arguments.one_step) recurrence.plan.outputs = 0;
  for (const auto& [slot, name] : setup.declared) {
    const Sizes sizes = *call_.weight_sizes(slot);
    recurrence.weights[direction][slot] = call_.weight(
        direction * slots_ + slot, name, {sizes.data, sizes.rank}, "like the forward direction's");
  }
}

template <class T>
void RecurrentCall<T>::take_dropout(const OptionalTensor& mask, double probability) {
  TE_CHECK(probability >= 0 && probability < 1, "recurrent_dropout must lie in [0, 1), got ",
           probability);
  if (!mask) return;
  recurrence.dropout =
      call_.flags(*mask, "dropout_mask", state_shape(0), "directions, batch, size");
  recurrence.dropout_scale = 1 / (1 - probability);
}

template <class T>
const double* RecurrentCall<T>::take_zoneout(
    const OptionalTensor& mask, const std::optional<std::vector<double>>& probabilities) {
  if (mask) {
    recurrence.zoneout = call_.step_bytes(*mask, "zoneout_mask",
                                          recurrence.directions * recurrence.plan.widest_state);
  }
  if (!probabilities) return nullptr;
  TE_CHECK(probabilities->size() == size_t(outline_.states), "zoneout must have ", outline_.states,
           " entries, got ", probabilities->size());
  for (double p : *probabilities) TE_CHECK(p >= 0 && p < 1, "zoneout must lie in [0, 1), got ", p);
  return probabilities->data();
}

template <class T>
typename RecurrentCall<T>::StateShape RecurrentCall<T>::state_shape(int part) const {
  return {{recurrence.directions, recurrence.batch.size, recurrence.plan.states[part].width},
          call_.arguments.one_step};
}

template <class T>
int64_t RecurrentCall<T>::output_width(int part) const {
  const Plan& plan = recurrence.plan;
  return part < plan.outputs ? recurrence.directions * plan.states[part].width : 0;
}

template <class T>
const void* RecurrentCall<T>::state(const OptionalTensor& tensor, Name name, int part) {
  if (!tensor) return nullptr;
  return call_.values<void>(tensor, name, state_shape(part), "directions, batch, size");
}

template <class T>
void RecurrentCall<T>::take_sequences(RecurrentForward& io) {
  recurrence.input = call_.input();
  recurrence.reset = call_.reset();
  recurrence.saved =
      call_.saved<T>({recurrence.directions, recurrence.batch.rows, recurrence.plan.record_width});
  const OptionalTensors& states = call_.arguments.states;
  for (int i = 0; i < int(states.size()); ++i) {
    const int part = i % outline_.states;
    const Name name{outline_.state_names[part], i == part ? "the initial " : "the reset "};
    (i == part ? io.initial : io.restart).part[part] = state(states[i], name, part);
  }
}

// The results are the output, the final states, and then any other states' sequences.
template <class T>
RecurrentForward RecurrentCall<T>::forward() {
  RecurrentForward io;
  take_sequences(io);
  if (!call_.arguments.one_step) {
    const Steps<char> output = call_.sequence_result(output_width(0), call_.stored());
    if (recurrence.plan.outputs > 0) io.outputs[0] = output;
  }
  for (int part = 0; part < outline_.states; ++part) {
    io.final.part[part] = call_.result<void>(state_shape(part), call_.stored());
  }
  for (int part = 1; part < recurrence.plan.outputs; ++part) {
    io.outputs[part] = call_.sequence_result(output_width(part), call_.stored());
  }
  return io;
}

template <class T>
RecurrentBackward<T> RecurrentCall<T>::backward() {
  RecurrentForward unused;  // the records hold the states, but these must still be checked
  take_sequences(unused);
  const int parts = outline_.states, outputs = recurrence.plan.outputs;
  const int first_state = !call_.arguments.one_step;
  const OptionalTensors& grads = call_.checked_grads(parts + greater(first_state, outputs));
  const OptionalTensors &weights = call_.arguments.weights, &states = call_.arguments.states;

  RecurrentBackward<T> io;
  for (int part = 0; part < outputs; ++part) {
    io.d_outputs[part] =
        call_.sequence(grads[part ? parts + part : 0], "the output's gradient", output_width(part));
  }
  for (int part = 0; part < parts; ++part) {
    io.d_final.part[part] = state(grads[first_state + part], "a state's gradient", part);
  }
  if (call_.backward->wants_input) {
    io.d_input = call_.sequence_result(call_.input_size(), call_.stored());
  }
  io.wants_weights = call_.backward->wants_weights;
  for (size_t i = 0; io.wants_weights && i < weights.size(); ++i) {
    if (!weights[i]) continue;
    io.d_weights[i / slots_][i % slots_] = call_.result<void>(weights[i]->sizes(), call_.stored());
  }
  for (int i = 0; i < int(states.size()); ++i) {
    if (!states[i]) continue;
    if (i < parts) {
      io.d_initial.part[i] = call_.result<void>(state_shape(i), call_.stored());
    } else {
      io.d_restart.part[i - parts] = call_.result<T>(state_shape(i - parts), call_.arithmetic());
    }
  }
  return io;
}

template class RecurrentCall<float>;
template class RecurrentCall<double>;

}  // namespace torch_ext
