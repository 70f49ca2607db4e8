// The driver for any size: per stage of a step, a GEMM for each direction and one fused kernel.
#pragma once

#include "cuda/passes.h"

namespace torch_ext::cuda {

template <class Pass, class T = typename Pass::Scalar>
struct Tick {
  Pass pass;
  T* work;  // [directions, batch, stride]
  int64_t stride, visit;
  int index;

  TE_DEVICE void operator()() const {
    const Team team(pass.call.batch, 1);
    pass.tick(team, work + (team.direction * pass.call.batch.size + team.b) * stride, visit, index);
  }
};

template <class Pass, class T = typename Pass::Scalar>
void run_stepwise(const Pass& pass) {
  const int directions = pass.call.directions;
  const int64_t batch = pass.call.batch.size, longest = longest_length(pass.call.batch);
  const int64_t stride = round_up(pass.work_width(), kWarp);
  const runtime::Buffer<T> work(directions * batch * stride);
  zero(work.data(), directions * batch * stride);  // the GEMMs read idle rows too
  for (int64_t visit = 0;; ++visit) {
    for (int index = 0; index < pass.links(); ++index) {
      launch(batch, directions, 0, Tick<Pass>{pass, work.data(), stride, visit, index});
      if (visit == longest) return;
      for (int direction = 0; direction < directions; ++direction) {
        const Link<T> link = pass.link(direction, index);
        T* rows = work.data() + direction * batch * stride;
        runtime::matmul<T>(rows + link.target, stride,
                           {rows + link.source, batch, link.matrix.rows, stride}, link.matrix,
                           link.accumulate);
      }
    }
  }
}

}  // namespace torch_ext::cuda
