// Makes the ops of a sequence operator from one function, void run(SequenceCall&, options...):
// NAME and _NAME_inference, _NAME_forward, which also returns what backward needs, and
// _NAME_backward.
#pragma once

#include "ops/registry.h"
#include "ops/sequence_call.h"

namespace torch_ext {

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

  // Converting an argument from Python is slow beside one step, so _NAME_inference has defaults,
  // which `options` gives as torch.nn's. Rules written in Python are simpler without them.
  static bool declare(const std::string& name, const std::string& options) {
    const std::string with_defaults =
        "Tensor input, Tensor?[] weights, Tensor?[] states, Tensor? lengths=None, "
        "Tensor? offsets=None, Tensor? batch_sizes=None, Tensor? reset=None, "
        "bool batch_first=False, " +
        options + ") -> Tensor[]";
    std::string shared = with_defaults;
    for (size_t at; (at = shared.find('=')) != shared.npos;) {
      shared.erase(at, shared.find_first_of(",)", at) - at);
    }
    register_op(name, "(" + shared, TORCH_BOX(&forward<false>));
    register_op("_" + name + "_inference", "(" + with_defaults, TORCH_BOX(&forward<false>));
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
