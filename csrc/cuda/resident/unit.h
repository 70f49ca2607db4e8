// The units of cells/cell.h, for a thread that keeps its one unit's fields in registers.
#pragma once

#include "cells/step.h"
#include "cuda/resident/exchange.h"

namespace torch_ext::cuda::resident {

// What a step's control flow depends on, under Plan's names. For a plain cell it is all constant.
struct Outline {
  FieldSet sums, recorded, differentiated;
  struct {
    int size;
  } stages;
  const StatePart* states;
  int outputs;
  bool zones_out, has_scalars, drops;
};

template <class Cell, bool kPlain>
TE_INLINE Outline outline_of(const Recurrence<float>& call) {
  const Plan& plan = call.plan;
  if constexpr (kPlain) {
    constexpr PlainFields kFields = Cell::kPlain;
    constexpr FieldSet kLinked = kFields.sums | kFields.targets;
    constexpr FieldSet kStates = field_range(Cell::kHidden, Cell::kStates);
    return {kFields.sums, kLinked | kFields.others | kStates, kLinked, {1}, plan.states.items, 1};
  } else {
    return {plan.summed,        plan.recorded,           plan.differentiated,
            {plan.stages.size}, plan.states.items,       plan.outputs,
            plan.zones_out,     plan.needs_whole_rows(), call.dropout != nullptr};
  }
}

// What backward reads from memory for a step. Forward uses the fields and the scalars.
template <class Cell>
struct StepValues {
  float fields[Cell::kFields], scalars[kMaxScalars];
  unsigned d_outputs[Cell::kStates];  // not yet widened
  unsigned zoneout;
};

template <class Cell>
constexpr int kVectorStride = Cell::kSlots * Cell::kGates | 1;  // odd, for the banks

// It is `units`, `row` and `u` at once. Cells take those as const, hence the mutable members.
template <class Cell, bool kPlain>
struct Unit {
  const Outline plan;
  const Recurrence<float>& call;
  mutable Exchange exchange;  // a reference to it would put the whole thread in local memory
  const float* vectors;
  int row, index;     // the sequence within the block, and the unit within the cell
  bool live = false;  // whether the sequence has this step
  mutable StepValues<Cell> values{};
  mutable float gradients[kAllFields<Cell>] = {};
  mutable float states[Cell::kStates] = {};  // the outgoing ones, or backward's carry

  TE_DEVICE float operator[](int field) const { return values.fields[field]; }
  TE_DEVICE void set(int field, float x) const { values.fields[field] = x; }
  TE_DEVICE bool has(int) const { return true; }  // an absent bias is zero
  TE_DEVICE float vector(int slot, int block) const { return vectors[slot * Cell::kGates + block]; }
  TE_DEVICE float emitted(int part) const { return states[part]; }
  TE_DEVICE void emit(int part, float x) const { states[part] = x; }
  TE_DEVICE float d(int field) const { return gradients[field]; }
  TE_DEVICE void set_d(int field, float x) const { gradients[field] = x; }
  TE_DEVICE float carry(int part) const { return states[part]; }
  TE_DEVICE void set_carry(int part, float x) const { states[part] = x; }
  TE_DEVICE float d_output(int part) const {
    return widen(values.d_outputs[part], call.precision.stored);
  }
  TE_DEVICE float kept(int part) const {
    return call.zoneout.data ? float(values.zoneout >> part & 1) : float(call.plan.zoneout[part]);
  }
  TE_DEVICE float scalar(int i) const { return values.scalars[i]; }
  TE_DEVICE void set_scalar(int i, float x) const { values.scalars[i] = x; }

  // A plain cell's thread is checked once, so that its passes become one run of instructions.
  template <class Body>
  TE_DEVICE void each(int width, const Body& body) const {
    if (kPlain || (live && index < width)) body(*this);
  }

  template <class Body>
  TE_DEVICE void each_row(const Body& body) const {
    body(*this);
  }

  template <int kCount, class Term>
  TE_DEVICE void moments(int width, FieldSet used, const Term& term,
                         Moments<float> (&out)[kCount]) const {
    statistics<true>(width, used, term, out);
  }

  template <int kCount, class Term>
  TE_DEVICE void means(int width, FieldSet used, const Term& term, float (&out)[kCount]) const {
    Moments<float> results[kCount] = {};
    statistics<false>(width, used, term, results);
    unroll<kCount>([&](auto k) { out[k] = results[k].mean; });
  }

 private:
  template <bool kVariances, int kCount, class Term>
  TE_DEVICE void statistics(int width, FieldSet used, const Term& term,
                            Moments<float> (&out)[kCount]) const {
    float own[kCount] = {};
    unroll<kCount>([&](auto k) {
      if (contains(used, k)) own[k] = term(*this, k);
    });
    exchange.moments<kVariances>(row, index, width, used, own, out);
  }
};

}  // namespace torch_ext::cuda::resident
