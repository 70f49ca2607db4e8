// The part of a call that is the same for every cell: from tensors to a backend's arguments.
#pragma once

#include "core/recurrent.h"
#include "ops/sequence_call.h"

namespace torch_ext {

struct CellOutline {
  int slots, states;
  const char* const* state_names;
};

// `weights` has the same number of slots for each direction; trailing ones may be left off.
// `states` has the initial states, and may go on with as many that a reset goes to.
template <class T>
class RecurrentCall {
 public:
  // `direction` has DirectML's numbering.
  RecurrentCall(SequenceCall& call, int64_t direction, int64_t operands, CellOutline outline);

  Recurrence<T> recurrence;

  // For the cell to configure itself from, after which the weights that it has accepted are read.
  Setup setup(int direction) const;
  void take_weights(int direction, const Setup& setup);

  void take_dropout(const OptionalTensor& mask, double probability);
  // Returns the probabilities, or null.
  const double* take_zoneout(const OptionalTensor& mask,
                             const std::optional<std::vector<double>>& probabilities);

  // These read the remaining arguments and make the results.
  RecurrentForward forward();
  RecurrentBackward<T> backward();

 private:
  struct StateShape {
    int64_t sizes[3];
    size_t first;
    operator Shape() const { return {sizes + first, 3 - first}; }
  };

  StateShape state_shape(int part) const;
  int64_t output_width(int part) const;
  const void* state(const OptionalTensor& tensor, Name name, int part);
  void take_sequences(RecurrentForward& io);

  SequenceCall& call_;
  CellOutline outline_;
  size_t slots_;
};

}  // namespace torch_ext
