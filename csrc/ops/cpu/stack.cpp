// The ops that run all of a stack's layers in one call, on a dense batch:
//   _stack_run    sequences and optional states in, as from the module, or a cell's one step;
//   _stack_step   a frame in, and the states updated where they lie;
//   _stack_chunk  the same for several frames, with lengths.
// They return nothing for arguments that do not fit. Their callers then run one layer at a time,
// with errors that know the arguments' names.
#include "core/runtime.h"
#include "ops/cpu/numbered.h"
#include "ops/prepared.h"
#include "ops/registry.h"

namespace torch_ext {
namespace {

struct Stack {
  struct Layer : PreparedLayer {
    OptionalTensors weights;
  };

  int64_t input_size = 0;
  bool batch_first = false;
  std::vector<Layer> layers;

  const Layer& last() const { return layers.back(); }
  int parts() const { return last().state_widths.size(); }
  int64_t state_size(int part, int64_t sequences) const {
    return layers.size() * greater(1, last().directions) * sequences * last().state_widths[part];
  }

  // `call` is that of all the layers together, with fresh results in the batch's order.
  void run(StackCall call, const float* input, float* output) const {
    const Batch& batch = call.batch;
    const int64_t width = last().output_size, spare = batch.rows * width;
    const auto steps = [&](auto* data, int64_t width) {
      using Result = Steps<std::remove_pointer_t<decltype(data)>>;
      return batch.batch_first ? Result{data, batch.steps * width, width}
                               : Result{data, width, batch.size * width};
    };
    // The layers write to the two in turn, and the last one to `output`.
    const runtime::Buffer<float> other(layers.size() > 1 ? spare : 0);
    call.input = steps(input, input_size);
    for (size_t i = 0; i < layers.size(); ++i) {
      call.output = steps((layers.size() - i) % 2 ? output : other.data(), width);
      const void** pointer = call.weights;
      for (const OptionalTensor& weight : layers[i].weights) {
        *pointer++ = weight ? read<void>(*weight) : nullptr;
      }
      layers[i].run(call);
      call.input = steps(static_cast<const float*>(call.output.data), width);
      for (int part = 0; part < parts(); ++part) {
        const int64_t size = state_size(part, batch.size) / layers.size();
        const void*& initial = call.initial.part[part];
        if (initial) initial = static_cast<const float*>(initial) + size;
        call.final.part[part] = static_cast<float*>(call.final.part[part]) + size;
      }
    }
  }
};

// Stacks never change once they are listed, so calls run outside the lock.
using Stacks = Numbered<const Stack>;

Tensors run(int64_t number, const Tensor& input, const OptionalTensor& h, const OptionalTensor& c) {
  const auto stack = Stacks::find(number);
  if (!stack) return {};
  const Stack::Layer& last = stack->last();
  const Shape shape = input.sizes();
  const bool one_step = shape.size() == 2 && stack->layers.size() == 1 && last.directions == 1;
  if (!(one_step || shape.size() == 3) || input.numel() == 0) return {};
  const int64_t wanted[] = {shape[0], shape[!one_step], stack->input_size};
  if (!fits(input, "input", Shape(wanted, 3).slice(one_step))) return {};
  const bool batch_first = stack->batch_first;
  StackCall call;
  call.batch = one_step ? dense_batch(1, shape[0], false)
                        : dense_batch(shape[batch_first], shape[!batch_first], batch_first);

  OptionalTensor states[kMaxStates] = {h, c};
  Tensors results;
  results.reserve(1 + stack->parts());
  if (!one_step)
    results.push_back(empty({shape[0], shape[1], last.output_size}, ScalarType::Float));
  for (int part = 0; part < stack->parts(); ++part) {
    const int64_t sizes[] = {int64_t(stack->layers.size()) * last.directions, call.batch.size,
                             last.state_widths[part]};
    const Shape state_shape = Shape(sizes, 3).slice(one_step || !last.directions);
    if (OptionalTensor& state = states[part]) {
      if (!fits(*state, "the initial state", state_shape)) return {};
      if (!state->is_contiguous()) state = as_contiguous(*state);
      call.initial.part[part] = read<void>(*state);
    }
    call.final.part[part] =
        write<void>(results.emplace_back(empty(state_shape, ScalarType::Float)));
  }
  stack->run(call, read<float>(as_contiguous(input)),
             one_step ? nullptr : write<float>(results[0]));
  return results;
}

// `memory` holds each state after the other, so its size gives the batch's.
template <size_t kRank>
OptionalTensor advance(int64_t number, const Tensor& input, const Tensor& memory,
                       const OptionalTensor& lengths) {
  const auto stack = Stacks::find(number);
  const Shape shape = input.sizes();
  if (!stack || shape.size() != kRank || shape[kRank - 2] == 0) return {};
  int64_t sizes[] = {kRank == 3 ? shape[0] : 1, shape[kRank - 2], stack->input_size};
  const Shape wanted = Shape(sizes, 3).slice(3 - kRank);
  int64_t starts[kMaxStates], size = 0;
  for (int part = 0; part < stack->parts(); ++part) {
    starts[part] = std::exchange(size, size + stack->state_size(part, sizes[1]));
  }
  if (!fits(input, "frame", wanted) || !fits(memory, "memory", {size}) || !memory.is_contiguous()) {
    return {};
  }
  StackCall call;
  call.batch = dense_batch(sizes[0], sizes[1], false);
  const std::vector<int64_t> kept = take_lengths(call.batch, lengths);
  for (int part = 0; part < stack->parts(); ++part) {
    call.initial.part[part] = call.final.part[part] = write<float>(memory) + starts[part];
  }
  sizes[2] = stack->last().output_size;
  Tensor output = empty(wanted, ScalarType::Float);
  stack->run(call, read<float>(as_contiguous(input)), write<float>(output));
  return output;
}

OptionalTensor step(int64_t number, const Tensor& frame, const Tensor& memory) {
  return advance<2>(number, frame, memory, {});
}

const bool kStackDeclared =
    register_op("_stack_run",
                "(int stack, Tensor input, Tensor? h=None, Tensor? c=None) -> Tensor[]",
                TORCH_BOX(&run)) &&
    register_op("_stack_step", "(int stack, Tensor frame, Tensor(a!) memory) -> Tensor?",
                TORCH_BOX(&step)) &&
    register_op("_stack_chunk",
                "(int stack, Tensor chunk, Tensor(a!) memory, Tensor? lengths) -> Tensor?",
                TORCH_BOX(&advance<3>));

}  // namespace

void add_to_stack(int64_t number, PreparedLayer layer, const SequenceArguments& arguments) {
  const int64_t input_size = arguments.input.sizes().back();
  const auto before = Stacks::find(number);
  Stack stack = before ? *before : Stack{input_size, arguments.batch_first};
  if (before) {
    const PreparedLayer& last = before->last();
    TE_CHECK(input_size == last.output_size && layer.output_size == last.output_size &&
                 layer.state_widths == last.state_widths && layer.directions == last.directions &&
                 layer.directions > 0,
             "a stack's later layer must take the output of the one before, and have its sizes");
  }
  OptionalTensors weights = arguments.weights;
  for (OptionalTensor& weight : weights) {
    if (weight) weight = as_contiguous(*weight);
  }
  stack.layers.push_back({std::move(layer), std::move(weights)});
  Stacks::replace(number, std::make_shared<const Stack>(std::move(stack)));
}

}  // namespace torch_ext

// Not an op, because a finalizer may run while something traces the dispatcher.
extern "C" TE_EXPORTED void torch_ext_release_stack(std::int64_t number) {
  torch_ext::Stacks::replace(number, nullptr);
}
