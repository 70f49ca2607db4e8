#include "ops/svdf.h"

#include "core/svdf.h"
#include "ops/prepared.h"
#include "ops/sequence_op.h"

namespace torch_ext {
namespace {

PreparedLayer prepare(const Svdf<float>& blank) {
  return {blank.units, 0, {blank.filters() * blank.memory}, [blank](const StackCall& call) {
            const auto floats = [](const void* data) { return static_cast<const float*>(data); };
            Svdf<float> svdf = blank;
            svdf.batch = call.batch;
            svdf.input = call.input;
            svdf.reset = {};
            svdf.feature_weights = floats(call.weights[0]);
            svdf.time_weights = floats(call.weights[1]);
            svdf.bias = floats(call.weights[2]);
            backend::svdf_forward<float>(svdf, {floats(call.initial.part[0]), call.output,
                                                static_cast<float*>(call.final.part[0])});
          }};
}

const bool kSvdfDeclared = SequenceOp<run_svdf>::declare("svdf", kSvdfOptions);

}  // namespace

void run_svdf(SequenceCall& call, int64_t rank, const ActivationList& activation, int64_t operands,
              int64_t longest) {
  call.bound_lengths(longest);
  check_activation_count(activation, 1);
  const OptionalTensors& weights = call.arguments.weights;
  TE_CHECK(weights.size() == 3, "weights must have 3 entries, got ", weights.size());
  TE_CHECK(call.arguments.states.size() == 1, "states must have 1 entry, got ",
           call.arguments.states.size());
  const OptionalTensor& state = call.arguments.states[0];
  const int64_t filters = matrix_size(call.weight_sizes(0), "weights_feature", 0);
  const int64_t memory = matrix_size(sizes_of(weights[1]), "weights_time", 1);
  TE_CHECK(rank >= 1 && filters % rank == 0, "rank must be positive and divide the ", filters,
           " filters, got ", rank);
  const int64_t state_shape[] = {call.batch().size, filters * memory};
  constexpr const char* kStateMeaning = "batch, filters * memory";

  dispatch_arithmetic(call.arithmetic(), [&](auto scalar) {
    using T = decltype(scalar);
    const auto result = [&](Shape shape) { return call.result<T>(shape, call.arithmetic()); };
    const auto sequence_result = [&](int64_t width) {
      return typed<T>(call.sequence_result(width, call.arithmetic()));
    };
    Svdf<T> svdf{
        call.batch(), typed<const T>(call.input()), call.input_size(), filters / rank, rank,
        memory};
    svdf.feature_weights = static_cast<const T*>(
        call.weight(0, "weights_feature", {filters, svdf.input_size}, "filters, input's features"));
    svdf.time_weights =
        call.values<T>(weights[1], "weights_time", {filters, memory}, "filters, memory");
    svdf.bias = call.values<T>(weights[2], "bias", {svdf.units}, "filters / rank");
    svdf.activation = activation_at<T>(activation, 0, Kind::kIdentity);
    svdf.reset = call.reset();
    svdf.precision = call.precision(operands);
    if constexpr (std::is_same_v<T, float>) {
      if (PreparedLayer* layer = call.prepared()) {
        *layer = prepare(svdf);
        return;
      }
    }
    const T* initial = call.values<T>(state, "state", state_shape, kStateMeaning);
    svdf.saved = call.saved<T>({svdf.saved_size()});
    if (!call.backward) {
      return backend::svdf_forward<T>(svdf,
                                      {initial, sequence_result(svdf.units), result(state_shape)});
    }

    SvdfBackward<T> io;
    const OptionalTensors& grads = call.checked_grads(2);
    io.d_output = typed<const T>(call.sequence(grads[0], "the output's gradient", svdf.units));
    io.d_final = call.values<T>(grads[1], "the state's gradient", state_shape, kStateMeaning);
    if (call.backward->wants_input) io.d_input = sequence_result(svdf.input_size);
    if (call.backward->wants_weights) {
      io.d_feature_weights = result(weights[0]->sizes());
      io.d_time_weights = result(weights[1]->sizes());
      if (weights[2]) io.d_bias = result(weights[2]->sizes());
    }
    if (state) io.d_initial = result(state_shape);
    backend::svdf_backward(svdf, io);
  });
}

}  // namespace torch_ext
