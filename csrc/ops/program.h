// What the ops of a step program share with those of a frozen one.
#pragma once

#include "ops/tensors.h"
#include "program/program.h"

namespace torch_ext {

struct ProgramArguments {
  const std::string& program;
  const Tensors &inputs, &states, &constants, &statics;
  const OptionalTensors& restarts;
  const OptionalTensor &seed, &lengths, &offsets, &batch_sizes, &reset;
  bool batch_first, reverse;
  int64_t operands, longest;
};

using RunInFloat32 = std::function<void(program::Call<float>&)>;

// Checks the arguments of an inference call and makes its results, but leaves the rest to `run`.
Tensors with_program_call(const ProgramArguments& arguments, const RunInFloat32& run);

}  // namespace torch_ext
