// The ops of a step program that has a packed matrix for each product, in the order of its nodes:
//   _recurrent_frozen   is `recurrent`, without gradients;
//   _program_prepare    keeps such a call as a stream, which updates its states where they lie;
//   _program_chunk      gives a stream its next frames;
//   _program_step       the same for one frame [B, I], if the step has one input and one output.
// The last two return nothing for arguments that do not fit, as a stack's ops do.
#include <algorithm>

#include "ops/cpu/numbered.h"
#include "ops/packed.h"
#include "ops/program.h"
#include "ops/registry.h"

namespace torch_ext {
namespace {

// Returns the tensors that `call` then points into.
Tensors take_matrices(program::Call<float>& call, int64_t dtype, const Tensors& matrices) {
  const std::vector<program::Node>& nodes = call.graph().nodes;
  const auto is_product = [](const program::Node& node) {
    return node.op == program::Op::kProduct;
  };
  const size_t products = std::count_if(nodes.begin(), nodes.end(), is_product);
  TE_CHECK(matrices.size() == products, "the step program takes ", products, " matrices, got ",
           matrices.size());
  call.precision = packed_precision(dtype);
  call.matrices.resize(nodes.size());
  Tensors kept;
  for (size_t n = 0; n < nodes.size(); ++n) {
    if (!is_product(nodes[n])) continue;
    const Tensor& matrix = matrices[kept.size()];
    check_packed(matrix, "a matrix", call.precision, nodes[n].loops.inner, nodes[n].loops.depth);
    call.matrices[n] = read<void>(kept.emplace_back(as_contiguous(matrix)));
  }
  return kept;
}

// AOTInductor's C++ runtime passes None for an empty list.
using MaybeTensors = std::optional<Tensors>;

Tensors run_frozen_program(int64_t dtype, const MaybeTensors& matrices, const std::string& text,
                           const Tensors& inputs, const Tensors& states,
                           const MaybeTensors& constants, const MaybeTensors& statics,
                           const OptionalTensors& restarts, const OptionalTensor& seed,
                           const OptionalTensor& lengths, const OptionalTensor& offsets,
                           const OptionalTensor& batch_sizes, const OptionalTensor& reset,
                           bool batch_first, bool reverse) {
  const Tensors none;
  return with_program_call(
      {text, inputs, states, constants.value_or(none), statics.value_or(none), restarts, seed,
       lengths, offsets, batch_sizes, reset, batch_first, reverse, 0, 0},
      [&](program::Call<float>& call) {
        const Tensors kept = take_matrices(call, dtype, matrices.value_or(none));
        backend::run_program(call);
      });
}

class ProgramStream {
 public:
  // `kept` has every tensor that the call points into, and its states first.
  ProgramStream(const program::Call<float>& call, const std::string& text, Tensors kept)
      : program_(program::Program::of(text)), kept_(std::move(kept)), call_(call) {
    call_.program = program_.get();
    call_.seed = &seed_;
    for (size_t slot = 0; slot < graph().states.size(); ++slot) {
      call_.carried_in[slot] = call_.carried_out[slot] = write<float>(kept_[slot]);
    }
    const auto may_fail = [](const program::Node& node) {
      return node.op == program::Op::kRequire;
    };
    if (std::any_of(graph().nodes.begin(), graph().nodes.end(), may_fail)) {
      for (const program::Port& port : graph().states) earlier_.emplace_back(size() * port.width);
    }
    run_ = backend::prepare_program(call_);
  }

  const program::Graph& graph() const { return program_->graph; }
  int64_t size() const { return call_.batch.size; }

  // The tensors are contiguous, with time first.
  void run(const Batch& batch, const Tensor* inputs, const Tensor* outputs, int64_t seed) {
    const std::lock_guard lock(mutex_);
    call_.batch.steps = batch.steps;
    call_.batch.rows = batch.rows;
    call_.batch.lengths = batch.lengths;
    seed_ = seed;
    for (size_t slot = 0; slot < graph().inputs.size(); ++slot) {
      const int64_t width = graph().inputs[slot].width;
      call_.inputs[slot] = {read<float>(inputs[slot]), width, batch.size * width};
    }
    for (size_t slot = 0; slot < graph().outputs.size(); ++slot) {
      const int64_t width = graph().outputs[slot].width;
      call_.results[slot] = {write<float>(outputs[slot]), width, batch.size * width};
    }
    for (size_t slot = 0; slot < earlier_.size(); ++slot) {
      std::copy_n(call_.carried_in[slot], earlier_[slot].size(), earlier_[slot].data());
    }
    try {
      run_();
    } catch (...) {
      for (size_t slot = 0; slot < earlier_.size(); ++slot) {
        std::copy(earlier_[slot].begin(), earlier_[slot].end(), call_.carried_out[slot]);
      }
      throw;
    }
  }

 private:
  const std::shared_ptr<const program::Program> program_;
  const Tensors kept_;
  program::Call<float> call_;
  int64_t seed_ = 0;
  // If the step can fail, as on an index, one caller's bad frame must not ruin the others' states.
  std::vector<std::vector<float>> earlier_;
  std::function<void()> run_;
  std::mutex mutex_;
};

// The inputs have no steps.
Tensors prepare_stream(int64_t number, int64_t dtype, const Tensors& matrices,
                       const std::string& text, const Tensors& inputs, const Tensors& states,
                       const Tensors& constants, const Tensors& statics) {
  Tensors kept;
  for (const Tensors* group : {&states, &constants, &statics}) {
    for (const Tensor& tensor : *group) {
      TE_CHECK(kept.emplace_back(tensor).is_contiguous(), "a stream's tensors must be contiguous");
    }
  }
  const OptionalTensor none, unused_seed = empty({1}, ScalarType::Long);
  const OptionalTensors restarts(states.size());
  return with_program_call({text, inputs, states, constants, statics, restarts, unused_seed, none,
                            none, none, none, false, false, 0, 0},
                           [&](program::Call<float>& call) {
                             for (Tensor& matrix : take_matrices(call, dtype, matrices))
                               kept.push_back(matrix);
                             Numbered<ProgramStream>::replace(
                                 number, std::make_shared<ProgramStream>(call, text, kept));
                           });
}

Tensors run_program_chunk(int64_t number, const Tensors& inputs, const OptionalTensor& lengths,
                          int64_t seed) {
  const auto stream = Numbered<ProgramStream>::find(number);
  if (!stream || inputs.size() != stream->graph().inputs.size() || inputs[0].dim() != 3) return {};
  const int64_t steps = inputs[0].size(0), size = stream->size();
  Tensors chunks, outputs;
  for (const program::Port& port : stream->graph().inputs) {
    const Tensor& input = inputs[chunks.size()];
    if (!fits(input, "chunk", {steps, size, port.width})) return {};
    chunks.push_back(as_contiguous(input));
  }
  Batch batch = dense_batch(steps, size, false);
  const std::vector<int64_t> kept = take_lengths(batch, lengths);
  for (const program::Port& port : stream->graph().outputs) {
    outputs.push_back(empty({steps, size, port.width}, ScalarType::Float));
  }
  stream->run(batch, chunks.data(), outputs.data(), seed);
  return outputs;
}

OptionalTensor run_program_step(int64_t number, const Tensor& frame) {
  const auto stream = Numbered<ProgramStream>::find(number);
  if (!stream) return {};
  const program::Graph& graph = stream->graph();
  if (graph.inputs.size() != 1 || graph.outputs.size() != 1 ||
      !fits(frame, "frame", {stream->size(), graph.inputs[0].width})) {
    return {};
  }
  const Tensor input = as_contiguous(frame);
  Tensor output = empty({stream->size(), graph.outputs[0].width}, ScalarType::Float);
  stream->run(dense_batch(1, stream->size(), false), &input, &output, 0);
  return output;
}

// Saved programs hold the first op's name and its arguments' order.
const bool kFrozenProgramsDeclared =
    register_op("_recurrent_frozen",
                "(int dtype, Tensor[]? matrices, str program, Tensor[] inputs, Tensor[] states, "
                "Tensor[]? constants, Tensor[]? statics, Tensor?[] restarts, Tensor? seed=None, "
                "Tensor? lengths=None, Tensor? offsets=None, Tensor? batch_sizes=None, "
                "Tensor? reset=None, bool batch_first=False, bool reverse=False) -> Tensor[]",
                TORCH_BOX(&run_frozen_program)) &&
    register_op("_program_prepare",
                "(int stream, int dtype, Tensor[] matrices, str program, Tensor[] inputs, "
                "Tensor[] states, Tensor[] constants, Tensor[] statics) -> Tensor[]",
                TORCH_BOX(&prepare_stream)) &&
    register_op("_program_chunk",
                "(int stream, Tensor[] inputs, Tensor? lengths, int seed) -> Tensor[]",
                TORCH_BOX(&run_program_chunk)) &&
    register_op("_program_step", "(int stream, Tensor frame) -> Tensor?",
                TORCH_BOX(&run_program_step));

}  // namespace
}  // namespace torch_ext

// Not an op, for the reason that torch_ext_release_stack is none.
extern "C" TE_EXPORTED void torch_ext_release_stream(std::int64_t number) {
  torch_ext::Numbered<torch_ext::ProgramStream>::replace(number, nullptr);
}
