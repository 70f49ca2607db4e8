// Chooses the driver that runs a call's steps.
#pragma once

#include "cuda/driver_setting.h"
#include "cuda/persistent.h"
#include "cuda/resident/driver.h"
#include "cuda/stepwise.h"

namespace torch_ext::cuda {

// Resident, unless the batch would take so many rounds that stepwise is faster. Where that cannot
// run, persistent if the weights fit one block.
template <class Cell, class Loop, class T = typename Cell::Scalar>
void drive(const Loop& loop, const Cell* cells) {
  using Pass = std::conditional_t<Loop::kBackward, BackwardPass<Cell>, ForwardPass<Cell>>;
  const Pass pass{{loop, {cells[0], cells[1]}}};
  const std::string_view setting = driver_setting();
  if (setting == "stepwise") return run_stepwise(pass);

  if constexpr (sizeof(T) == 4) {
    resident::Driver<Cell, Loop> driver(loop, cells);
    if (driver.fits() && setting != "persistent") {
      const bool wins = driver.step_microseconds() <= stepwise_microseconds(loop.call);
      if (!wins && setting != "resident") return run_stepwise(pass);
      if (driver.run()) return;
    }
  }
  TE_CHECK(setting != "resident",
           "TORCH_EXT_CUDA_DRIVER=resident needs a GPU and a build for sm_80 ",
           "or later, a dtype other than float64, and recurrent weights that fit on the chip");

  const Persistent<Pass> persistent(pass);
  TE_CHECK(setting != "persistent" || persistent.fits(), "TORCH_EXT_CUDA_DRIVER=persistent needs ",
           persistent.shared_size(), " bytes of shared memory for this cell, but a block has ",
           shared_limit());
  persistent.fits() ? persistent.run() : run_stepwise(pass);
}

}  // namespace torch_ext::cuda
