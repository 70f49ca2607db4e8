// A stage as drivers run it: the cell's equations, inside what any cell can have. That is zoneout,
// and states other than h as results.
#pragma once

#include "cells/cell.h"

namespace torch_ext {

// After a cell's own fields come the gradients that zoneout holds back from it.
template <class Cell>
constexpr int kAllFields = Cell::kFields + Cell::kStates;

// With a mask, the probabilities do not matter.
template <class Cell>
void add_zoneout(Plan& plan, const double* probabilities) {
  plan.zones_out = true;
  for (int part = 0; part < Cell::kStates; ++part) {
    plan.zoneout[part] = probabilities ? probabilities[part] : 0;
    plan.add_gradient(Cell::kFields + part, 1, plan.states[part].width);
  }
}

template <class Cell, class Units>
TE_INLINE void step_forward(const Cell& cell, int stage, const Units& units) {
  using T = typename Cell::Scalar;
  const auto& plan = units.plan;
  cell.forward(stage, units);
  if (!TE_UNLIKELY(plan.zones_out) || stage + 1 < plan.stages.size) return;
  unroll<Cell::kStates>([&](auto part) TE_LAMBDA {
    units.each(plan.states[part].width, [&](const auto& u) TE_LAMBDA {
      const auto kept = u.kept(part);
      u.emit(part, kept * u[Cell::kHidden + part] + (T(1) - kept) * u.emitted(part));
    });
  });
}

template <class Cell, class Units>
TE_INLINE void step_backward(const Cell& cell, int stage, const Units& units) {
  const auto& plan = units.plan;
  if (TE_UNLIKELY(plan.zones_out || plan.outputs > 1) && stage + 1 == plan.stages.size) {
    unroll<Cell::kStates>([&](auto part) TE_LAMBDA {
      if (part == 0 && !plan.zones_out) return;  // d_hidden() sees to it
      units.each(plan.states[part].width, [&](const auto& u) TE_LAMBDA {
        auto d_state = u.carry(part) + u.d_output(part);
        if (plan.zones_out) {
          const auto held = u.kept(part) * d_state;
          u.set_d(Cell::kFields + part, held);
          d_state -= held;
        }
        u.set_carry(part, d_state);
      });
    });
  }
  cell.backward(stage, units);
  if (!TE_UNLIKELY(plan.zones_out) || stage > 0) return;
  unroll<Cell::kStates>([&](auto part) TE_LAMBDA {
    units.each(plan.states[part].width, [&](const auto& u) TE_LAMBDA {
      u.set_carry(part, u.carry(part) + u.d(Cell::kFields + part));
    });
  });
}

}  // namespace torch_ext
