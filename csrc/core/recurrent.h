// The call from ops/ into a backend's time loops.
#pragma once

#include "cells/cell.h"
#include "core/batch.h"

namespace torch_ext {

// h and c as [directions, batch, width]; a null part is zero, or unwanted.
template <class T>
struct States {
  T* part[2] = {};
};

template <class Cell, class T = typename Cell::Scalar>
struct Recurrence {
  Plan plan;
  Batch batch;
  int directions = 1;
  bool starts_reversed = false;  // whether direction 0 runs backward; direction 1 always does
  Cell cells[2];
  Steps<const T> input;
  Steps<const bool> reset;  // may be null
  T* saved = nullptr;       // [directions, batch.rows, plan.record_width]; null in inference

  TE_INLINE bool reversed(int direction) const { return direction == 1 || starts_reversed; }

  // Whether the state is zeroed just before this direction visits step t.
  TE_INLINE bool cut_before(int direction, int64_t b, int64_t t, int64_t length) const {
    if (!reset.data) return false;
    if (!reversed(direction)) return *batch.at(reset, b, t);
    return t + 1 < length && *batch.at(reset, b, t + 1);
  }

  template <class U>
  TE_INLINE U* state_row(const States<U>& states, int part, int direction, int64_t b) const {
    U* data = states.part[part];
    return data ? data + (direction * batch.size + b) * plan.state_width(part) : nullptr;
  }
};

template <class T>
struct RecurrentForward {
  States<const T> initial;
  States<T> final;
  Steps<T> output;  // the directions side by side; may be null
};

template <class T>
struct RecurrentBackward {
  Steps<const T> d_output;  // may be null
  States<const T> d_final;
  Steps<T> d_input;  // may be null
  States<T> d_initial;
  T* d_weights[2][kWeightSlots] = {};  // for every weight that is present, or for none
};

namespace backend {

template <class Cell, class T = typename Cell::Scalar>
void recurrent_forward(const Recurrence<Cell>& call, const RecurrentForward<T>& io);

template <class Cell, class T = typename Cell::Scalar>
void recurrent_backward(const Recurrence<Cell>& call, const RecurrentBackward<T>& io);

}  // namespace backend
}  // namespace torch_ext
