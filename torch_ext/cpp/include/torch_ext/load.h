// For a C++ program that runs a model with torch_ext's ops, without Python.
#pragma once

#include <ATen/Version.h>
#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

namespace torch_ext {

// Registers the ops with torch, from the library in `folder` that suits the processor it runs on.
// Call it before loading a model. Returns the instruction set: "avx512", "avx2" or "portable".
inline std::string load(const std::filesystem::path& folder) {
  const std::string capability = at::get_cpu_capability();
  const std::string name = capability == "AVX512" ? "avx512"
                           : capability == "AVX2" ? "avx2"
                                                  : "portable";
  const std::string stem = "_kernels_" + name + ".";
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::filesystem::path path = std::filesystem::absolute(entry.path());
    if (path.filename().string().rfind(stem, 0) != 0 || path.extension() != ".so") continue;
    if (dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return name;
    throw std::runtime_error(std::string("torch_ext's kernels failed to load: ") + dlerror());
  }
  throw std::runtime_error("this processor needs torch_ext's " + stem + "*.so, which is not in " +
                           folder.string());
}

}  // namespace torch_ext
