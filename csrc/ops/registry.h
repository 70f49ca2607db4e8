#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace torch_ext {

using BoxedKernel = void (*)(StableIValue*, std::uint64_t, std::uint64_t);

// Registers this library's kernel for an op, and the schema if it is this library's to define.
// The result exists to initialise a static with.
bool register_op(const std::string& name, const std::string& signature, BoxedKernel kernel);

// NAME gets its autograd rule from Python. _NAME_inference is the same kernel without one, which
// spares short calls the detour.
inline bool register_with_inference(const std::string& name, const std::string& signature,
                                    BoxedKernel kernel) {
  return register_op(name, signature, kernel) &&
         register_op("_" + name + "_inference", signature, kernel);
}

}  // namespace torch_ext
