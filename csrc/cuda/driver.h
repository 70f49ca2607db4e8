#pragma once

#include <cstdlib>
#include <string_view>

#include "cuda/persistent.h"
#include "cuda/stepwise.h"

namespace torch_ext::cuda {

// Runs the persistent driver if the weights fit, unless TORCH_EXT_CUDA_DRIVER names one.
template <class Pass>
void drive(const Pass& pass) {
  const char* setting = std::getenv("TORCH_EXT_CUDA_DRIVER");
  const std::string_view driver = setting ? setting : "auto";
  TE_CHECK(driver == "auto" || driver == "persistent" || driver == "stepwise",
           "TORCH_EXT_CUDA_DRIVER must be auto, persistent or stepwise, got '", driver, "'");
  const Persistent<Pass> persistent(pass);
  TE_CHECK(driver != "persistent" || persistent.fits(), "TORCH_EXT_CUDA_DRIVER=persistent needs ",
           persistent.shared_size(), " bytes of shared memory for this cell, but a block has ",
           shared_limit());
  driver != "stepwise" && persistent.fits() ? persistent.run() : run_stepwise(pass);
}

}  // namespace torch_ext::cuda
