// Makes the ops of a sequence operator from one function, void run(SequenceCall&, options...):
// NAME and _NAME_inference, _NAME_forward, which also returns what backward needs, and
// _NAME_backward. With kTakesSteps, the private three take input [batch, features] as one step.
#pragma once

#include "ops/registry.h"
#include "ops/sequence_call.h"

namespace torch_ext {

// Saved programs hold these names and the arguments' order, so a new argument goes last and has a
// default. Converting one from Python is slow beside a step, so the defaults are torch.nn's.
inline std::string sequence_signature(const std::string& options) {
  return "Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, "
         "Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, "
         "bool batch_first=False, " +
         options + ") -> Tensor[]";
}

template <auto kRun, bool kTakesSteps = false>
struct SequenceOp;

template <class... Options, void (*kRun)(SequenceCall&, Options...), bool kTakesSteps>
struct SequenceOp<kRun, kTakesSteps> {
  template <bool kPrivate, bool kSaves>
  static Tensors forward(const Tensor& input, const OptionalTensors& weights,
                         const OptionalTensors& states, const OptionalTensor& lengths,
                         const OptionalTensor& offsets, const OptionalTensor& batch_sizes,
                         const OptionalTensor& reset, bool batch_first, Options... options) {
    return run({input, weights, states, lengths, offsets, batch_sizes, reset, batch_first},
               kPrivate, kSaves, nullptr, options...);
  }

  static Tensors backward(const OptionalTensors& grads, const Tensor& saved, bool wants_input,
                          bool wants_weights, const Tensor& input, const OptionalTensors& weights,
                          const OptionalTensors& states, const OptionalTensor& lengths,
                          const OptionalTensor& offsets, const OptionalTensor& batch_sizes,
                          const OptionalTensor& reset, bool batch_first, Options... options) {
    const BackwardArguments extra{grads, saved, wants_input, wants_weights};
    return run({input, weights, states, lengths, offsets, batch_sizes, reset, batch_first}, true,
               false, &extra, options...);
  }

  static bool declare(const std::string& name, const std::string& options) {
    const std::string shared = sequence_signature(options);
    constexpr auto kPublic = &forward<false, false>, kInference = &forward<true, false>,
                   kForward = &forward<true, true>;
    register_op(name, "(" + shared, TORCH_BOX(kPublic));
    register_op("_" + name + "_inference", "(" + shared, TORCH_BOX(kInference));
    register_op("_" + name + "_forward", "(" + shared, TORCH_BOX(kForward));
    return register_op(
        "_" + name + "_backward",
        "(Tensor?[] grads, Tensor saved, bool wants_input, bool wants_weights, " + shared,
        TORCH_BOX(&backward));
  }

 private:
  static Tensors run(SequenceArguments arguments, bool is_private, bool saves,
                     const BackwardArguments* extra, Options... options) {
    arguments.one_step = kTakesSteps && is_private && arguments.input.dim() == 2 &&
                         !arguments.offsets && !arguments.batch_sizes;
    SequenceCall call(arguments, saves, extra);
    kRun(call, options...);
    return call.take_results();
  }
};

}  // namespace torch_ext
