// The ops of a step program: `recurrent` and _recurrent_inference, _recurrent_forward, which also
// returns what backward needs, and _recurrent_backward.
//
// Forward gives the outputs and the final states. Backward gives the gradients that the program has
// of the inputs, the states, the constants, the statics and the restarts that are given.
#include "ops/program.h"

#include "ops/registry.h"
#include "ops/sequence_call.h"

namespace torch_ext {
namespace {

using program::Pass;
using program::Port;

template <class T>
class ProgramCall {
 public:
  ProgramCall(const ProgramArguments& arguments, const program::Program& program, Pass pass,
              SequenceCall& tensors)
      : arguments_(arguments), graph_(program.graph), tensors_(tensors) {
    tensors.bound_lengths(arguments.longest);
    call_ = {&program,
             pass,
             tensors.batch(),
             arguments.reverse,
             tensors.precision(arguments.operands),
             tensors.reset(),
             seed()};
    for (size_t slot = 0; slot < graph_.inputs.size(); ++slot) {
      call_.inputs.push_back(steps(arguments.inputs[slot], "an input", graph_.inputs[slot]));
    }
    for (size_t slot = 0; slot < graph_.states.size(); ++slot) {
      const Port& port = graph_.states[slot];
      call_.carried_in.push_back(by_sequence(arguments.states[slot], "a state", port));
      call_.restarts.push_back(by_sequence(arguments.restarts[slot], "a reset state", port));
    }
    for (size_t slot = 0; slot < graph_.constants.size(); ++slot) {
      call_.constants.push_back(
          by_sequence(arguments.constants[slot], "a constant", graph_.constants[slot]));
    }
    for (size_t slot = 0; slot < graph_.statics.size(); ++slot) {
      const Tensor& tensor = arguments.statics[slot];
      TE_CHECK(tensor.numel() == graph_.statics[slot].width, "static ", slot, " must have ",
               graph_.statics[slot].width, " elements, got shape ", describe(tensor.sizes()));
      call_.statics.push_back(
          tensors.values<T>(tensor, "a tensor of the cell's", tensor.sizes(), ""));
    }
  }

  program::Call<T>& prepare() {
    call_.backward() ? prepare_backward() : prepare_forward();
    call_.record = tensors_.saved<T>({call_.record_size().elements(call_.batch.rows)});
    return call_;
  }

 private:
  void prepare_forward() {
    for (const Port& port : graph_.outputs) call_.results.push_back(sequence_result(port));
    for (const Tensor& state : arguments_.states) call_.carried_out.push_back(result_like(state));
  }

  void prepare_backward() {
    const size_t outputs = graph_.outputs.size();
    const OptionalTensors& grads = tensors_.checked_grads(outputs + graph_.states.size());
    for (size_t slot = 0; slot < outputs; ++slot) {
      call_.d_outputs.push_back(steps(grads[slot], "an output's gradient", graph_.outputs[slot]));
    }
    for (const Port& port : graph_.inputs) {
      call_.results.push_back(port.has_gradient ? sequence_result(port) : Steps<T>{});
    }
    for (size_t slot = 0; slot < graph_.states.size(); ++slot) {
      const Port& port = graph_.states[slot];
      call_.carried_in[slot] = by_sequence(grads[outputs + slot], "a state's gradient", port);
      call_.carried_out.push_back(port.has_gradient ? result_like(arguments_.states[slot])
                                                    : nullptr);
    }
    for (size_t slot = 0; slot < graph_.constants.size(); ++slot) {
      const bool wanted = graph_.constants[slot].has_gradient;
      call_.d_constants.push_back(wanted ? result_like(arguments_.constants[slot]) : nullptr);
    }
    for (size_t slot = 0; slot < graph_.statics.size(); ++slot) {
      const bool wanted = graph_.statics[slot].has_gradient;
      call_.d_statics.push_back(wanted ? result_like(arguments_.statics[slot]) : nullptr);
    }
    for (size_t slot = 0; slot < graph_.states.size(); ++slot) {
      const OptionalTensor& restart = arguments_.restarts[slot];
      const bool wanted = restart && graph_.states[slot].has_gradient;
      call_.d_restarts.push_back(wanted ? result_like(*restart) : nullptr);
    }
  }

  const int64_t* seed() const {
    const auto draws = [](const program::Node& node) { return node.op == program::Op::kNoise; };
    if (std::none_of(graph_.nodes.begin(), graph_.nodes.end(), draws)) return nullptr;
    const OptionalTensor& seed = arguments_.seed;
    TE_CHECK(seed && seed->numel() == 1 && dtype_of(*seed) == ScalarType::Long,
             "seed must be one int64, since the step draws noise");
    admit(*seed, "seed", arguments_.inputs[0]);
    return read<int64_t>(*seed);
  }

  Steps<const T> steps(const OptionalTensor& tensor, const char* name, const Port& port) {
    return typed<const T>(tensors_.sequence(tensor, name, port.width));
  }

  const T* by_sequence(const OptionalTensor& tensor, const char* name, const Port& port) {
    if (!tensor) return nullptr;
    const int64_t size = call_.batch.size;
    TE_CHECK(tensor->dim() > 0 && tensor->size(0) == size && tensor->numel() == size * port.width,
             name, " must have ", port.width, " elements for each of the ", size,
             " sequences, got shape ", describe(tensor->sizes()));
    return tensors_.values<T>(tensor, name, tensor->sizes(), "");
  }

  Steps<T> sequence_result(const Port& port) {
    return typed<T>(tensors_.sequence_result(port.width, tensors_.arithmetic()));
  }

  T* result_like(const Tensor& tensor) {
    return tensors_.result<T>(tensor.sizes(), tensors_.arithmetic());
  }

  const ProgramArguments& arguments_;
  const program::Graph& graph_;
  SequenceCall& tensors_;
  program::Call<T> call_;
};

Tensors run_program(const ProgramArguments& arguments, Pass pass, const BackwardArguments* extra,
                    const RunInFloat32& instead = {}) {
  const std::shared_ptr<const program::Program> program = program::Program::of(arguments.program);
  const program::Graph& graph = program->graph;
  const auto check_count = [](const char* name, size_t given, const std::vector<Port>& ports) {
    TE_CHECK(given == ports.size(), "the step program takes ", ports.size(), " ", name, ", got ",
             given);
  };
  check_count("inputs", arguments.inputs.size(), graph.inputs);
  check_count("states", arguments.states.size(), graph.states);
  check_count("restarts", arguments.restarts.size(), graph.states);
  check_count("constants", arguments.constants.size(), graph.constants);
  check_count("statics", arguments.statics.size(), graph.statics);

  const OptionalTensors none;
  const SequenceArguments batch{arguments.inputs[0],
                                none,
                                none,
                                arguments.lengths,
                                arguments.offsets,
                                arguments.batch_sizes,
                                arguments.reset,
                                arguments.batch_first};
  SequenceCall tensors(batch, pass == Pass::kForward, extra);
  if (instead) {
    instead(ProgramCall<float>(arguments, *program, pass, tensors).prepare());
  } else {
    dispatch_arithmetic(tensors.arithmetic(), [&](auto zero) {
      backend::run_program(
          ProgramCall<decltype(zero)>(arguments, *program, pass, tensors).prepare());
    });
  }
  return tensors.take_results();
}

// AOTInductor passes None for a list that holds no tensor.
using List = const std::optional<Tensors>&;
using Restarts = const std::optional<OptionalTensors>&;

template <class... Rest>
struct ProgramOps {
  template <Pass kPass>
  static Tensors forward(const std::string& program, const Tensors& inputs, List states,
                         List constants, List statics, Restarts restarts, Rest... rest) {
    return run(kPass, nullptr, program, inputs, states, constants, statics, restarts, rest...);
  }

  static Tensors backward(const OptionalTensors& grads, const Tensor& saved,
                          const std::string& program, const Tensors& inputs, List states,
                          List constants, List statics, Restarts restarts, Rest... rest) {
    const BackwardArguments extra{grads, saved, true, true};
    return run(Pass::kBackward, &extra, program, inputs, states, constants, statics, restarts,
               rest...);
  }

  static Tensors run(Pass pass, const BackwardArguments* extra, const std::string& program,
                     const Tensors& inputs, List states, List constants, List statics,
                     Restarts restarts, Rest... rest) {
    const Tensors empty;
    const auto listed = [&](List tensors) -> const Tensors& { return tensors ? *tensors : empty; };
    const OptionalTensors zeros(restarts ? 0 : listed(states).size());
    return run_program({program, inputs, listed(states), listed(constants), listed(statics),
                        restarts ? *restarts : zeros, rest...},
                       pass, extra);
  }

  // Saved programs hold these names and the arguments' order.
  static bool declare() {
    const std::string shared =
        "str program, Tensor[] inputs, Tensor[]? states, Tensor[]? constants, Tensor[]? statics, "
        "Tensor?[]? restarts, Tensor? seed=None, Tensor? lengths=None, Tensor? offsets=None, "
        "Tensor? batch_sizes=None, Tensor? reset=None, bool batch_first=False, bool reverse=False, "
        "int operands=0, int longest=0) -> Tensor[]";
    return register_with_inference("recurrent", "(" + shared,
                                   TORCH_BOX(&forward<Pass::kInference>)) &&
           register_op("_recurrent_forward", "(" + shared, TORCH_BOX(&forward<Pass::kForward>)) &&
           register_op("_recurrent_backward", "(Tensor?[] grads, Tensor saved, " + shared,
                       TORCH_BOX(&backward));
  }
};

using Maybe = const OptionalTensor&;
const bool kProgramsDeclared =
    ProgramOps<Maybe, Maybe, Maybe, Maybe, Maybe, bool, bool, int64_t, int64_t>::declare();

}  // namespace

Tensors with_program_call(const ProgramArguments& arguments, const RunInFloat32& run) {
  for (const Tensor& input : arguments.inputs) {
    TE_CHECK(dtype_of(input) == ScalarType::Float, "an input must be float32, got ",
             describe(dtype_of(input)));
  }
  return run_program(arguments, Pass::kInference, nullptr, run);
}

}  // namespace torch_ext

// For torch_ext/program/native.py. The first line has the record's sizes, and the next two each
// node's phase in forward and in backward, or -1. A refusal is its message after a "!".
extern "C" TE_EXPORTED const char* torch_ext_describe_program(const char* text, int64_t size) {
  using namespace torch_ext::program;
  thread_local std::string answer;
  try {
    const std::shared_ptr<const Program> program = Program::of({text, size_t(size)});
    const RecordSize& record = program->record;
    std::ostringstream out;
    out.imbue(std::locale::classic());
    out << record.fixed << " " << record.states << " " << record.sums << " " << record.kSumsAtMost
        << " " << record.has_jumps;
    for (const Pass pass : {Pass::kInference, Pass::kBackward}) {
      const Plan& plan = program->plan({pass, pass == Pass::kBackward, true});
      std::vector<int> phases(program->graph.nodes.size(), -1);
      for (int phase = 0; phase < kPhases; ++phase) {
        for (const Segment& segment : plan.segments[phase]) {
          for (int i = segment.begin; i < segment.end; ++i) phases[plan.code[i].node] = phase;
        }
      }
      out << "\n";
      for (const int phase : phases) out << phase << " ";
    }
    answer = out.str();
  } catch (const std::exception& error) {
    answer = std::string("!") + error.what();
  }
  return answer.c_str();
}
