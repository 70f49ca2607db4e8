#include "cells/gru.h"

#include "ops/recurrent.h"
#include "ops/sequence_op.h"

namespace torch_ext {
namespace {

constexpr int kSlots = kRecurrentBias + 1;

void gru(SequenceCall& call, int64_t direction, bool final_only, bool linear_before_reset,
         bool reset_gate_first, const ActivationList& activations, double clip) {
  const Directions directions(direction);
  call.expect_counts(kSlots * directions.count(), 1);
  check_activation_count(activations, 2 * directions.count());
  check_limit(clip, "clip");
  const OptionalTensors& weights = call.arguments.weights;
  call.matrix_size(weights[kInputWeight], "weight", 0);
  const int64_t size = call.matrix_size(weights[kRecurrentWeight], "recurrence", 1);

  dispatch_arithmetic(call.arithmetic(), [&](auto scalar) {
    using T = decltype(scalar);
    run_recurrent(call, directions, final_only, {"the initial state"}, [&](int d) {
      Gru<T> cell;
      const auto take = [&](Weight slot, const char* name, Shape shape, const char* meaning) {
        cell.weights[slot] = call.values<T>(weights[d * kSlots + slot],
                                            {name, directions.prefix(d)}, shape, meaning);
      };
      take(kRecurrentWeight, "recurrence", {3 * size, size}, "3 * hidden, hidden");
      take(kInputWeight, "weight", {3 * size, call.input_size()}, "3 * hidden, input's features");
      take(kInputBias, "input bias", {3 * size}, "3 * hidden");
      take(kRecurrentBias, "recurrent bias", {3 * size}, "3 * hidden");
      cell.size = size;
      (reset_gate_first ? cell.update_row : cell.reset_row) = size;
      cell.linear_before_reset = linear_before_reset;
      cell.gate = activation_at<T>(activations, 2 * d, Kind::kSigmoid, clip);
      cell.candidate = activation_at<T>(activations, 2 * d + 1, Kind::kTanh, clip);
      return cell;
    });
  });
}

const bool kDeclared = SequenceOp<gru>::declare(
    "gru",
    "int direction=0, bool final_only=False, bool linear_before_reset=True, "
    "bool reset_gate_first=True, float[]? activations=None, float clip=0.");

}  // namespace
}  // namespace torch_ext
