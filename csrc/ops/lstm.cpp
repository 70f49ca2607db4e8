#include "cells/lstm.h"

#include "ops/recurrent.h"
#include "ops/sequence_op.h"

namespace torch_ext {
namespace {

void lstm(SequenceCall& call, int64_t direction, bool coupled, const ActivationList& activations,
          double clip, double cell_clip, double proj_clip) {
  const Directions directions(direction);
  const OptionalTensors& weights = call.arguments.weights;
  // The slots after the biases may be left off, which makes short calls of a plain cell cheaper.
  constexpr size_t kPlainSlots = kRecurrentBias + 1;
  const size_t slots =
      weights.size() == kPlainSlots * directions.count() ? kPlainSlots : +kWeightSlots;
  call.expect_counts(slots * directions.count(), 2);
  check_activation_count(activations, 3 * directions.count());
  check_limit(clip, "clip");
  check_limit(cell_clip, "cell_clip");
  check_limit(proj_clip, "proj_clip");
  const auto has = [&](Weight slot) { return size_t(slot) < slots && weights[slot]; };
  TE_CHECK(has(kProjection) || !has(kProjectionBias), "projection_bias needs a projection");

  const char* first = directions.prefix(0);
  const int64_t gates = coupled ? 3 : 4;
  call.matrix_size(weights[kInputWeight], {"input weight", first}, 0);
  const int64_t sums = call.matrix_size(weights[kRecurrentWeight], {"recurrent weight", first}, 0);
  TE_CHECK(sums % gates == 0, first, "recurrent weight must have ", gates,
           " * cells rows with coupled=", coupled ? "True" : "False", ", got ", sums);
  const int64_t cells = sums / gates;
  const int64_t outputs =
      has(kProjection) ? call.matrix_size(weights[kProjection], {"projection", first}, 0) : cells;

  dispatch_arithmetic(call.arithmetic(), [&](auto scalar) {
    using T = decltype(scalar);
    run_recurrent(call, directions, false, {"the initial h", "the initial c"}, [&](int d) {
      Lstm<T> cell;
      const auto take = [&](Weight slot, const char* name, Shape shape, const char* meaning) {
        if (!has(slot)) return;
        cell.weights[slot] =
            call.values<T>(weights[d * slots + slot], {name, directions.prefix(d)}, shape, meaning);
      };
      take(kRecurrentWeight, "recurrent weight", {sums, outputs}, "gates * cells, outputs");
      take(kInputWeight, "input weight", {sums, call.input_size()},
           "gates * cells, input's features");
      take(kInputBias, "bias", {sums}, "gates * cells");
      take(kRecurrentBias, "recurrent bias", {sums}, "gates * cells");
      take(kPeephole, "peephole", {sums - cells}, "(gates - 1) * cells");
      take(kProjection, "projection", {outputs, cells}, "outputs, cells");
      take(kProjectionBias, "projection_bias", {outputs}, "outputs");
      take(kLayerNorm, "layer_norm", {sums}, "gates * cells");
      cell.lay_out(cells, outputs, coupled);
      cell.gate = activation_at<T>(activations, 3 * d, Kind::kSigmoid, clip);
      cell.candidate = activation_at<T>(activations, 3 * d + 1, Kind::kTanh, clip);
      cell.squash = activation_at<T>(activations, 3 * d + 2, Kind::kTanh, 0);
      cell.cell_clip = cell_clip;
      cell.projection_clip = proj_clip;
      return cell;
    });
  });
}

const bool kDeclared = SequenceOp<lstm>::declare(
    "lstm",
    "int direction=0, bool coupled=False, float[]? activations=None, float clip=0., "
    "float cell_clip=0., float proj_clip=0.");

}  // namespace
}  // namespace torch_ext
