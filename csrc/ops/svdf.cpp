#include "core/svdf.h"

#include "ops/sequence_op.h"

namespace torch_ext {
namespace {

void svdf(SequenceCall& call, int64_t rank, const ActivationList& activation) {
  call.expect_counts(3, 1);
  check_activation_count(activation, 1);
  TE_CHECK(!call.arguments.reset, "svdf takes no reset, got a tensor");
  const OptionalTensors& weights = call.arguments.weights;
  const OptionalTensor& state = call.arguments.states[0];
  const int64_t filters = call.matrix_size(weights[0], "weights_feature", 0);
  const int64_t memory = call.matrix_size(weights[1], "weights_time", 1);
  TE_CHECK(rank >= 1 && filters % rank == 0, "rank must be positive and divide the ", filters,
           " filters, got ", rank);
  const int64_t state_shape[] = {call.batch().size, filters * memory};
  constexpr const char* kStateMeaning = "batch, filters * memory";

  dispatch_arithmetic(call.arithmetic(), [&](auto scalar) {
    using T = decltype(scalar);
    Svdf<T> svdf{call.batch(), call.input<T>(), call.input_size(), filters / rank, rank, memory};
    svdf.feature_weights = call.values<T>(weights[0], "weights_feature", {filters, svdf.input_size},
                                          "filters, input's features");
    svdf.time_weights =
        call.values<T>(weights[1], "weights_time", {filters, memory}, "filters, memory");
    svdf.bias = call.values<T>(weights[2], "bias", {svdf.units}, "filters / rank");
    svdf.activation = activation_at<T>(activation, 0, Kind::kIdentity, 0);
    const T* initial = call.values<T>(state, "state", state_shape, kStateMeaning);
    svdf.saved = call.saved<T>({svdf.saved_size()});
    if (!call.backward) {
      return backend::svdf_forward<T>(
          svdf, {initial, call.sequence_result<T>(svdf.units), call.result<T>(state_shape)});
    }

    SvdfBackward<T> io;
    io.d_output = call.output_gradient<T>(svdf.units);
    io.d_final =
        call.values<T>(call.backward->grads[1], "the state's gradient", state_shape, kStateMeaning);
    if (call.backward->wants_input) io.d_input = call.sequence_result<T>(svdf.input_size);
    if (call.backward->wants_weights) {
      io.d_feature_weights = call.result<T>(weights[0]->sizes());
      io.d_time_weights = call.result<T>(weights[1]->sizes());
      if (weights[2]) io.d_bias = call.result<T>(weights[2]->sizes());
    }
    if (state) io.d_initial = call.result<T>(state_shape);
    backend::svdf_backward(svdf, io);
  });
}

const bool kDeclared = SequenceOp<svdf>::declare("svdf", "int rank=1, float[]? activation=None");

}  // namespace
}  // namespace torch_ext
