// The driver that the environment asks for.
#pragma once

#include <cstdlib>
#include <string_view>

#include "core/common.h"

namespace torch_ext::cuda {

inline std::string_view driver_setting() {
  const char* setting = std::getenv("TORCH_EXT_CUDA_DRIVER");
  const std::string_view name = setting ? setting : "auto";
  TE_CHECK(name == "auto" || name == "resident" || name == "persistent" || name == "stepwise",
           "TORCH_EXT_CUDA_DRIVER must be auto, resident, persistent or stepwise, got '", name,
           "'");
  return name;
}

}  // namespace torch_ext::cuda
