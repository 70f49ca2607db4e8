// The units of cells/cell.h, for a thread that keeps its one unit's fields in registers.
#pragma once

#include "cells/layer_norm.h"
#include "cells/plain.h"
#include "cells/step.h"
#include "core/recurrent.h"
#include "cuda/instructions.h"

namespace torch_ext::cuda {

// Whether a call is one that torch.nn could make, apart from its lengths and resets.
template <class Cell>
bool is_plain(const Recurrence<float>& call, const Cell* cells) {
  return are_plain(cells, call.directions) && call.plan.outputs <= 1 && !call.plan.zones_out &&
         !call.dropout;
}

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
    constexpr FieldSet kWithGradient = kFields.sums | kFields.targets;
    constexpr FieldSet kStates = field_range(Cell::kHidden, Cell::kStates);
    return {kFields.sums,      kWithGradient | kFields.others | kStates,
            kWithGradient,     {1},
            plan.states.items, 1};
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
  float d_outputs[Cell::kStates];
  unsigned zoneout;
};

template <class Cell>
constexpr int kVectorStride = Cell::kSlots * Cell::kGates | 1;  // odd, for the banks

// It is `units`, `row` and `u` at once. Cells take those as const, hence the mutable members. The
// Exchange forms a row's statistics, which a plain cell does not have.
template <class Cell, bool kPlain, class Exchange>
struct Unit {
  const Outline plan;
  const Recurrence<float>& call;
  mutable Exchange exchange;  // a reference to it would put the whole thread in local memory
  int row, index;             // the sequence within the block, and the unit within the cell
  bool live = false;          // whether the sequence has this step
  const float* vectors = nullptr;
  float biases[kCommonSlots][Cell::kGates] = {};  // a plain cell's only vectors
  mutable StepValues<Cell> values{};
  mutable float gradients[kAllFields<Cell>] = {};
  mutable float states[Cell::kStates] = {};  // the outgoing ones, or backward's carry

  TE_DEVICE float operator[](int field) const { return values.fields[field]; }
  TE_DEVICE void set(int field, float x) const { values.fields[field] = x; }
  TE_DEVICE bool has(int) const { return true; }  // an absent bias is zero
  TE_DEVICE float vector(int slot, int block) const {
    if (!kPlain) return vectors[slot * Cell::kGates + block];
    float bias = 0;  // an index known only at run time would put them in local memory
    unroll<Cell::kGates>([&](auto k) {
      const float candidate = biases[slot < kCommonSlots ? slot : 0][k];
      bias = k == block ? candidate : bias;
    });
    return bias;
  }
  TE_DEVICE float emitted(int part) const { return states[part]; }
  TE_DEVICE void emit(int part, float x) const { states[part] = x; }
  TE_DEVICE float d(int field) const { return gradients[field]; }
  TE_DEVICE void set_d(int field, float x) const { gradients[field] = x; }
  TE_DEVICE float carry(int part) const { return states[part]; }
  TE_DEVICE void set_carry(int part, float x) const { states[part] = x; }
  TE_DEVICE float d_output(int part) const { return values.d_outputs[part]; }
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
    if constexpr (!kPlain) exchange.template moments<kVariances>(row, index, width, used, own, out);
  }
};

}  // namespace torch_ext::cuda
