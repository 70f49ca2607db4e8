// How a step program's call is shared among threads and cut to fit the caches.
#pragma once

#include "cpu/schedule.h"
#include "program/plan.h"

namespace torch_ext::cpu {

// A slice is some sequences, which a team of `members` threads takes through all their steps.
struct ProgramDivision {
  int slices = 1, members = 1;
  bool shares_loop = false;  // if not, the team shares only the work before and after the loop
};

// With `slices`, only the teams are left to choose.
ProgramDivision divide_program(const program::Plan& plan, const Schedule& schedule, Format operand,
                               int slices = 0);

// With little to do in a step, each instruction's own cost dominates, and a span shares it best.
bool is_worth_hoisting(const program::Graph& graph, int64_t sequences);

// These are in rows. A span is never less than one step.
int64_t span_capacity(const program::Plan& plan, int64_t sequences, int element_bytes);
int64_t block_capacity(const program::Plan& plan, int element_bytes);

}  // namespace torch_ext::cpu
