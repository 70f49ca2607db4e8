// The call from ops/ into a backend's time loops. Whatever is void or char has the stored type.
#pragma once

#include "core/batch.h"
#include "core/plan.h"
#include "core/precision.h"

namespace torch_ext {

// Each state as [directions, batch, width]; a null part is zero, or unwanted.
template <class U>
struct States {
  U* part[kMaxStates] = {};
};

template <class T>
struct Recurrence {
  Plan plan;
  Precision precision;
  Batch batch;
  int directions = 1;
  bool starts_reversed = false;  // whether direction 0 runs backward; direction 1 always does
  const void* weights[2][kMaxSlots] = {};
  Steps<const char> input;
  Steps<const bool> reset;        // may be null
  const bool* dropout = nullptr;  // [directions, batch, outputs], true where h is kept; may be null
  T dropout_scale = 1;
  Steps<const std::uint8_t> zoneout;  // a bit per state, the directions side by side; may be null
  T* saved = nullptr;                 // [directions, batch.rows, plan.record_width], or null

  TE_INLINE bool reversed(int direction) const { return direction == 1 || starts_reversed; }

  // Whether the state restarts just before this direction reaches step t.
  TE_INLINE bool cut_before(int direction, int64_t b, int64_t t, int64_t length) const {
    if (!reset.data) return false;
    if (!reversed(direction)) return *batch.at(reset, b, t);
    return t + 1 < length && *batch.at(reset, b, t + 1);
  }

  // Where a sequence's row of a state begins, in elements.
  TE_INLINE int64_t state_index(int part, int direction, int64_t b) const {
    return (direction * batch.size + b) * plan.states[part].width;
  }

  // A direction's part of step t's row in a state's sequence, or null.
  template <class Byte>
  TE_INLINE Byte* step_row(const Steps<Byte>& tensor, int part, int direction, int64_t b,
                           int64_t t) const {
    if (!tensor.data) return nullptr;
    return batch.at(tensor, b, t) +
           direction * plan.states[part].width * bytes_of(precision.stored);
  }

  TE_INLINE const std::uint8_t* zoneout_row(int direction, int64_t b, int64_t t) const {
    return zoneout.data ? batch.at(zoneout, b, t) + direction * plan.widest_state : nullptr;
  }

  TE_INLINE bool drops(const Product& product) const { return dropout && product.recurrent; }
  TE_INLINE const bool* dropout_row(int direction, int64_t b) const {
    return dropout + state_index(0, direction, b);
  }

  // The first of a product's rows in its weight.
  TE_INLINE const void* matrix(int direction, const Product& product) const {
    return static_cast<const char*>(weights[direction][product.weight]) +
           product.weight_offset() * bytes_of(precision.matrices());
  }
};

struct RecurrentForward {
  States<const void> initial, restart;  // the second is where a reset goes
  States<void> final;
  Steps<char>
      outputs[kMaxStates];  // each state at every step, the directions side by side; or null
};

template <class T>
struct RecurrentBackward {
  Steps<const char> d_outputs[kMaxStates];  // may be null
  States<const void> d_final;
  States<void> d_initial;
  States<T> d_restart;
  Steps<char> d_input;  // may be null
  bool wants_weights = false;
  void* d_weights[2][kMaxSlots] = {};  // for every weight that is present
};

namespace backend {

// `cells` holds one per direction.
template <class Cell, class T = typename Cell::Scalar>
void recurrent_forward(const Recurrence<T>& call, const Cell* cells, const RecurrentForward& io);

template <class Cell, class T = typename Cell::Scalar>
void recurrent_backward(const Recurrence<T>& call, const Cell* cells,
                        const RecurrentBackward<T>& io);

#define TE_INSTANTIATE_FORWARD(Cell)                                              \
  template void recurrent_forward(const Recurrence<float>&, const Cell<float>*,   \
                                  const RecurrentForward&);                       \
  template void recurrent_forward(const Recurrence<double>&, const Cell<double>*, \
                                  const RecurrentForward&);
#define TE_INSTANTIATE_BACKWARD(Cell)                                              \
  template void recurrent_backward(const Recurrence<float>&, const Cell<float>*,   \
                                   const RecurrentBackward<float>&);               \
  template void recurrent_backward(const Recurrence<double>&, const Cell<double>*, \
                                   const RecurrentBackward<double>&);

}  // namespace backend
}  // namespace torch_ext
