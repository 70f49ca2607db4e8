// The units of cells/cell.h, for drivers that keep a step's fields in memory.
//
// A driver's Lanes spread a row over the hardware: lanes.each(width, f(at)), lanes.sum(width,
// f(at)) and lanes.once(f). `at` is a place in any row, with load and store for the arithmetic's
// type, load_stored and store_stored for the stored one, and load_flags for one bit of each byte.
#pragma once

#include "cells/layer_norm.h"

namespace torch_ext {

// The pointers to void or bytes may be null.
template <class T>
struct ForwardRow {
  T* record;
  T* next;  // the outgoing states, side by side
  void* outputs[kMaxStates];
  const std::uint8_t* zoneout;
};

template <class T>
struct BackwardRow {
  const T* record;
  T* gradient;
  T* carry;  // like `next`
  const void* d_outputs[kMaxStates];
  const std::uint8_t* zoneout;
};

template <class T, class Row, class At>
struct RecordUnit {
  using V = decltype(std::declval<At>().load(std::declval<const T*>()));

  const Plan& plan;
  const void* const* weights;
  const Row& row;
  At at;
  int width;

  TE_INLINE V operator[](int field) const { return at.load(row.record + plan.offset[field]); }
  TE_INLINE void set(int field, V x) const { at.store(row.record + plan.offset[field], x); }

  TE_INLINE bool has(int slot) const { return weights[slot]; }
  TE_INLINE V vector(int slot, int block) const {
    return at.load_stored(weights[slot], block * width);
  }

  TE_INLINE V emitted(int part) const { return at.load(row.next + start(part)); }
  TE_INLINE void emit(int part, V x) const {
    at.store(row.next + start(part), x);
    if (row.outputs[part]) at.store_stored(row.outputs[part], x);
  }

  TE_INLINE V d(int field) const { return at.load(row.gradient + plan.offset[field]); }
  TE_INLINE void set_d(int field, V x) const { at.store(row.gradient + plan.offset[field], x); }
  TE_INLINE V carry(int part) const { return at.load(row.carry + start(part)); }
  TE_INLINE void set_carry(int part, V x) const { at.store(row.carry + start(part), x); }
  TE_INLINE V d_output(int part) const {
    return row.d_outputs[part] ? at.load_stored(row.d_outputs[part], 0) : V{};
  }

  TE_INLINE V kept(int part) const {
    return row.zoneout ? at.load_flags(row.zoneout, part) : splat<V>(T(plan.zoneout[part]));
  }

 private:
  TE_INLINE int start(int part) const { return part ? plan.states[part].start : 0; }
};

// One sequence's units.
template <class T, class Row, class Lanes>
struct RecordUnits {
  const Plan& plan;
  const void* const* weights;
  const Row& row;
  const Lanes& lanes;

  template <class Body>
  TE_INLINE void each(int width, const Body& body) const {
    lanes.each(width, [&](auto at) TE_LAMBDA { body(unit(at, width)); });
  }

  template <class Body>
  TE_INLINE void each_row(const Body& body) const {
    body(*this);
  }

  template <int kCount, class Term>
  TE_INLINE void means(int width, FieldSet used, const Term& term, T (&out)[kCount]) const {
    unroll<kCount>([&](auto k) TE_LAMBDA {
      if (!contains(used, k)) return;
      out[k] = mean(width, [&](const auto& u) TE_LAMBDA { return term(u, k); });
    });
  }

  template <int kCount, class Term>
  TE_INLINE void moments(int width, FieldSet used, const Term& term,
                         Moments<T> (&out)[kCount]) const {
    unroll<kCount>([&](auto k) TE_LAMBDA {
      if (!contains(used, k)) return;
      out[k].mean = mean(width, [&](const auto& u) TE_LAMBDA { return term(u, k); });
      out[k].variance = mean(width, [&](const auto& u) TE_LAMBDA {
        const auto centred = term(u, k) - out[k].mean;
        return centred * centred;
      });
    });
  }

  TE_INLINE T scalar(int index) const { return row.record[plan.scalars + index]; }
  TE_INLINE void set_scalar(int index, T x) const {
    lanes.once([&] { row.record[plan.scalars + index] = x; });
  }

 private:
  template <class At>
  TE_INLINE RecordUnit<T, Row, At> unit(At at, int width) const {
    return {plan, weights, row, at, width};
  }

  template <class Term>
  TE_INLINE T mean(int width, const Term& term) const {
    return lanes.sum(width, [&](auto at) TE_LAMBDA { return term(unit(at, width)); }) / width;
  }
};

}  // namespace torch_ext
