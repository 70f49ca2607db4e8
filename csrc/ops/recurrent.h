// Makes a cell into a sequence operator.
#pragma once

#include "cells/step.h"
#include "ops/prepared.h"
#include "ops/recurrent_call.h"
#include "ops/sequence_op.h"

namespace torch_ext {

template <template <class> class Cell, class Configure = decltype(&Cell<float>::configure)>
struct RecurrentOp;

template <template <class> class Cell, class... Options>
struct RecurrentOp<Cell, void (Cell<float>::*)(Setup&, Options...)> {
  static std::string options() {
    return std::string("int direction=0, ") + Cell<float>::kOptions +
           ", int operands=0, SymInt longest=0, Tensor? dropout_mask=None, "
           "float recurrent_dropout=0., Tensor? zoneout_mask=None, float[]? zoneout=None";
  }

  static bool declare() {
    return SequenceOp<run, /*kTakesSteps=*/true>::declare(Cell<float>::kName, options());
  }

  static void run(SequenceCall& sequence, int64_t direction, Options... options, int64_t operands,
                  int64_t longest, const OptionalTensor& dropout_mask, double recurrent_dropout,
                  const OptionalTensor& zoneout_mask,
                  const std::optional<std::vector<double>>& zoneout) {
    sequence.bound_lengths(longest);
    dispatch_arithmetic(sequence.arithmetic(), [&](auto scalar) {
      using T = decltype(scalar);
      using Own = Cell<T>;
      RecurrentCall<T> call(sequence, direction, operands,
                            {Own::kSlots, Own::kStates, Own::kStateNames});
      Own cells[2];
      for (int d = 0; d < call.recurrence.directions; ++d) {
        Setup setup = call.setup(d);
        cells[d].configure(setup, options...);
        call.take_weights(d, setup);
      }
      call.take_dropout(dropout_mask, recurrent_dropout);
      if (zoneout_mask || zoneout) {
        add_zoneout<Own>(call.recurrence.plan, call.take_zoneout(zoneout_mask, zoneout));
      }
      if constexpr (std::is_same_v<T, float>) {
        if (PreparedLayer* layer = sequence.prepared()) {
          *layer = prepare(call.recurrence, cells, sequence.arguments.weights.size());
          return;
        }
      }
      if (sequence.backward) {
        const RecurrentBackward<T> io = call.backward();
        return backend::recurrent_backward(call.recurrence, cells, io);
      }
      const RecurrentForward io = call.forward();
      if (sequence.batch().size > 0 || sequence.batch().rows > 0) {
        backend::recurrent_forward(call.recurrence, cells, io);
      }
    });
  }
};

}  // namespace torch_ext
