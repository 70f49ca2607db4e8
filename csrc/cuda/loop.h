// Where a driver finds a sequence's data, whatever the cell. `step` counts from zero in the order
// in which a loop takes a sequence, and `t` is the time.
#pragma once

#include "core/recurrent.h"
#include "cuda/matrices.h"

namespace torch_ext::cuda {

// One sequence in one direction.
struct Sequence {
  int direction;
  int64_t b;
  int64_t length;  // negative past the end of the batch
};

TE_DEVICE Sequence sequence_at(const Batch& batch, int direction, int64_t b) {
  return {direction, b, b < batch.size ? safe_length(batch, b) : -1};
}

template <class T>
struct Loop {
  using Scalar = T;
  Recurrence<T> call;
  Range steps;  // that this launch makes

  TE_DEVICE bool has(const Sequence& own, int64_t step) const {
    return step >= steps.begin && step < own.length && step < steps.end;
  }

  TE_DEVICE bool cut_before(const Sequence& own, int64_t t) const {
    return call.cut_before(own.direction, own.b, t, own.length);
  }

  // What dropout multiplies a unit of h by.
  TE_DEVICE T dropout(const Sequence& own, int unit) const {
    return call.dropout_row(own.direction, own.b)[unit] ? call.dropout_scale : T(0);
  }

  // A product's weight as it is stored: [width, depth].
  TE_INLINE Matrix weight(int direction, const Product& product) const {
    return {call.matrix(direction, product), call.precision.stored, product.width(), product.depth,
            greater(1, product.depth)};
  }

  // The number of time t's row in a [directions, batch.rows, ...] array.
  TE_DEVICE int64_t row(const Sequence& own, int64_t t) const {
    return own.direction * call.batch.rows + call.batch.row(own.b, t);
  }

  TE_DEVICE T* record(const Sequence& own, int64_t t) const {
    return call.saved + row(own, t) * call.plan.record_width;
  }

  TE_DEVICE T load_state(const States<const void>& states, const Sequence& own, int part,
                         int unit) const {
    if (!states.part[part]) return 0;
    return load_as<T>(states.part[part], call.state_index(part, own.direction, own.b) + unit,
                      call.precision.stored);
  }

  TE_DEVICE void store_state(const States<void>& states, const Sequence& own, int part, int unit,
                             T value) const {
    if (!states.part[part]) return;
    store_as(states.part[part], call.state_index(part, own.direction, own.b) + unit,
             call.precision.stored, value);
  }
};

// Long inference goes in windows of steps, so as not to hold the input's sums of every step.
template <class T>
struct ForwardLoop : Loop<T> {
  static constexpr bool kBackward = false;
  using Loop<T>::call;
  using Loop<T>::steps;

  RecurrentForward io;
  const T* sums;  // [directions, rows, sums_stride]; a window's rows are [step][sequence]
  int64_t sums_stride;
  T* carried = nullptr;  // the states between windows, [directions, batch, plan.state_size]

  TE_DEVICE int64_t time(const Sequence& own, int64_t step) const {
    return call.reversed(own.direction) ? own.length - 1 - step : step;
  }

  TE_DEVICE const T* sums_row(const Sequence& own, int64_t step) const {
    if (!carried) return sums + this->row(own, time(own, step)) * sums_stride;
    const int64_t index = own.direction * steps.size() + step - steps.begin;
    return sums + (index * call.batch.size + own.b) * sums_stride;
  }

  // These two are for the sequences whose length reaches the launch's first step.
  TE_DEVICE T first_state(const Sequence& own, int part, int unit) const {
    return steps.begin > 0 ? carried_state(own, part, unit)
                           : this->load_state(io.initial, own, part, unit);
  }

  TE_DEVICE void hand_out(const Sequence& own, int part, int unit, T state) const {
    if (carried) carried_state(own, part, unit) = state;
    this->store_state(io.final, own, part, unit, state);
  }

 private:
  TE_DEVICE T& carried_state(const Sequence& own, int part, int unit) const {
    const Plan& plan = call.plan;
    return carried[(own.direction * call.batch.size + own.b) * plan.state_size +
                   plan.states[part].start + unit];
  }
};

template <class T>
struct BackwardLoop : Loop<T> {
  static constexpr bool kBackward = true;
  using Loop<T>::call;

  RecurrentBackward<T> io;
  T* gradients;  // [directions, batch.rows, plan.gradient_width]

  TE_DEVICE int64_t time(const Sequence& own, int64_t step) const {
    return call.reversed(own.direction) ? step : own.length - 1 - step;
  }

  TE_DEVICE T* gradient(const Sequence& own, int64_t t) const {
    return gradients + this->row(own, t) * call.plan.gradient_width;
  }

  // At a cut, the gradient goes to the reset state and no further back. Returns what is left.
  TE_DEVICE T divert(const Sequence& own, int part, int unit, T carry) const {
    if (T* d_restart = io.d_restart.part[part]) {
      d_restart[call.state_index(part, own.direction, own.b) + unit] += carry;
    }
    return 0;
  }
};

}  // namespace torch_ext::cuda
