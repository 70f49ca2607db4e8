// How the time loops call a cell. They are compiled once, not once per cell.
#pragma once

#include "cells/record.h"
#include "core/recurrent.h"

namespace torch_ext::cpu {

// One team member's part of any row of units.
struct Share {
  int member, members;

  // Cut at cache lines, so that members do not write to the same one.
  template <class T>
  Range units(int64_t width) const {
    return split(width, member, members, 64 / sizeof(T));
  }
};

// A few sequences' rows of one step. With whole rows in the plan, the share is all the units.
template <class Row>
struct RowGroup {
  const Plan& plan;
  const void* const* weights;
  const Row* rows;
  int count;
  Share share;
};

// run(cells, direction, stage, rows) applies cells/step.h.
template <class Row>
struct CellSteps {
  const void* cells;
  void (*run)(const void*, int, int, const RowGroup<Row>&);
};

template <class T>
void forward_loop(const Recurrence<T>& call, CellSteps<ForwardRow<T>> cell,
                  const RecurrentForward& io);

template <class T>
void backward_loop(const Recurrence<T>& call, CellSteps<BackwardRow<T>> cell,
                   const RecurrentBackward<T>& io);

}  // namespace torch_ext::cpu
