// The contract between a cell, which owns the equations, and a driver, which owns the loops.
//
// A cell is a struct with its op's name and options, enums of its weight slots and its fields, and
//   configure(setup, options...)  which checks the weights' shapes and fills in the plan;
//   forward(stage, units)         called once the stage's product has been added to its targets;
//   backward(stage, units)        called in reverse order. It sets the gradients of the stage's
//                                 targets, to which the driver then applies the transposed product.
// kStages, kGates and kStates bound its stages, the targets of one, and its states, which are the
// fields from kHidden on. The input products fill some of the first kGates fields. make_plain()
// sets its options to torch.nn's, whose fields are kPlain, so that a driver can compile that form
// without branches.
//
// The equations see values, never memory. units.each(width, f) calls f(u), where u stands for a
// SIMD vector of units on the CPU and for one unit on a GPU. Fields are named by constants, so a
// driver may keep them in a record (cells/record.h) or in registers.
//   u[field], u.set(field, x)             a field
//   u.has(slot), u.vector(slot, block)    this unit's element of a bias or another vector
//   u.emit(part, x), u.emitted(part)      forward: an outgoing state
//   u.d(field), u.set_d(field, x)         backward: a field's gradient
//   u.carry(part), u.set_carry(part, x)   backward: the gradient of the outgoing state, which the
//                                         cell replaces by the direct one of the incoming state
//   u.d_output(part)                      backward: that of the state as a result of this step
//   u.kept(part)                          the share of its old value that a state keeps
// units.each_row(f) calls f(row), for what spans a sequence's units: row.each, row.moments and
// row.means, and row.scalar(i) and row.set_scalar(i, x), which are saved. See cells/layer_norm.h.
#pragma once

#include "cells/setup.h"

namespace torch_ext {

// Of a cell with one stage, which adds its fields to the plan in their order, each as wide as h.
struct PlainFields {
  FieldSet sums, targets;  // of the input products, and of the stage
  FieldSet others;         // that are recorded, apart from the states
};

template <class Unit, class V>
TE_INLINE V plus(const Unit& u, V x, int bias, int block) {
  return u.has(bias) ? x + u.vector(bias, block) : x;
}

template <class Unit, class V>
TE_INLINE V plus_biases(const Unit& u, V x, int block) {
  return plus(u, plus(u, x, kInputBias, block), kRecurrentBias, block);
}

// The gradient of the h that a cell emits.
template <class Unit>
TE_INLINE auto d_hidden(const Unit& u) {
  return u.plan.zones_out ? u.carry(0) : u.carry(0) + u.d_output(0);
}

// The same for a cell whose incoming h acts only through the recurrent product.
template <class Unit>
TE_INLINE auto take_d_hidden(const Unit& u) {
  const auto d_h = d_hidden(u);
  u.set_carry(0, decltype(d_h){});
  return d_h;
}

}  // namespace torch_ext
