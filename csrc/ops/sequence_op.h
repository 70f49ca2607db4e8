// Makes the ops of a sequence operator from one function, void run(SequenceCall&, options...):
// NAME and _NAME_inference, _NAME_forward, which also returns what backward needs, and
// _NAME_backward.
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

template <auto kRun>
struct SequenceOp;

template <class... Options, void (*kRun)(SequenceCall&, Options...)>
struct SequenceOp<kRun> {
  template <bool kSaves>
  static Tensors forward(const Tensor& input, const OptionalTensors& weights,
                         const OptionalTensors& states, const OptionalTensor& lengths,
                         const OptionalTensor& offsets, const OptionalTensor& batch_sizes,
                         const OptionalTensor& reset, bool batch_first, Options... options) {
    return run({input, weights, states, lengths, offsets, batch_sizes, reset, batch_first}, kSaves,
               nullptr, options...);
  }

  static Tensors backward(const OptionalTensors& grads, const Tensor& saved, bool wants_input,
                          bool wants_weights, const Tensor& input, const OptionalTensors& weights,
                          const OptionalTensors& states, const OptionalTensor& lengths,
                          const OptionalTensor& offsets, const OptionalTensor& batch_sizes,
                          const OptionalTensor& reset, bool batch_first, Options... options) {
    const BackwardArguments extra{grads, saved, wants_input, wants_weights};
    return run({input, weights, states, lengths, offsets, batch_sizes, reset, batch_first}, false,
               &extra, options...);
  }

  static bool declare(const std::string& name, const std::string& options) {
    const std::string shared = sequence_signature(options);
    register_with_inference(name, "(" + shared, TORCH_BOX(&forward<false>));
    register_op("_" + name + "_forward", "(" + shared, TORCH_BOX(&forward<true>));
    return register_op(
        "_" + name + "_backward",
        "(Tensor?[] grads, Tensor saved, bool wants_input, bool wants_weights, " + shared,
        TORCH_BOX(&backward));
  }

 private:
  static Tensors run(const SequenceArguments& arguments, bool saves, const BackwardArguments* extra,
                     Options... options) {
    SequenceCall call(arguments, saves, extra);
    kRun(call, options...);
    return call.take_results();
  }
};

}  // namespace torch_ext
