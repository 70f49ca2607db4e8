// Two more ops of each sequence operator, for matrices in the layout of core/packed.h:
// _NAME_frozen runs the call, and _NAME_prepare adds its layer to a stack instead.
#include "cells/all.h"
#include "ops/recurrent.h"
#include "ops/svdf.h"

namespace torch_ext {
namespace {

using Integers = std::vector<int64_t>;

template <auto kRun>
struct FrozenOp;

template <class... Options, void (*kRun)(SequenceCall&, Options...)>
struct FrozenOp<kRun> {
  template <bool kPrepares>
  static Tensors run(int64_t stack, int64_t dtype, const Integers& shapes, const Tensor& input,
                     const OptionalTensors& weights, const OptionalTensors& states,
                     const OptionalTensor& lengths, const OptionalTensor& offsets,
                     const OptionalTensor& batch_sizes, const OptionalTensor& reset,
                     bool batch_first, Options... options) {
    const SequenceArguments arguments{input,   weights,     states, lengths,
                                      offsets, batch_sizes, reset,  batch_first};
    PreparedLayer layer;
    SequenceCall call(arguments, false, nullptr);
    call.take_packed_matrices(dtype, shapes, kPrepares ? &layer : nullptr);
    kRun(call, options...);
    if (kPrepares) add_to_stack(stack, std::move(layer), arguments);
    return call.take_results();
  }

  static Tensors frozen(int64_t dtype, const Integers& shapes, const Tensor& input,
                        const OptionalTensors& weights, const OptionalTensors& states,
                        const OptionalTensor& lengths, const OptionalTensor& offsets,
                        const OptionalTensor& batch_sizes, const OptionalTensor& reset,
                        bool batch_first, Options... options) {
    return run<false>(0, dtype, shapes, input, weights, states, lengths, offsets, batch_sizes,
                      reset, batch_first, options...);
  }

  static bool declare(const std::string& name, const std::string& options) {
    const std::string shared = "int dtype, int[] shapes, " + sequence_signature(options);
    return register_op("_" + name + "_frozen", "(" + shared, TORCH_BOX(&frozen)) &&
           register_op("_" + name + "_prepare", "(int stack, " + shared, TORCH_BOX(&run<true>));
  }
};

#define TE_DECLARE(Cell) \
  FrozenOp<RecurrentOp<Cell>::run>::declare(Cell<float>::kName, RecurrentOp<Cell>::options()),
const bool kFrozenDeclared[] = {TE_FOR_EACH_CELL(TE_DECLARE)
                                    FrozenOp<run_svdf>::declare("svdf", kSvdfOptions)};

}  // namespace
}  // namespace torch_ext
