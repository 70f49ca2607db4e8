// The contract between a cell, which owns the equations, and a driver, which owns the loops.
//
// Each step of each sequence has a record: a row of numbers that ends in the incoming state.
// A step is one or two stages. In a stage the driver adds a matrix product to the record and then
// calls cell.forward(stage, rows). Backward walks the stages in reverse: cell.backward(stage, rows)
// fills a gradient row with the record's layout, and the driver applies the transposed product.
//
// `rows` hides the hardware. rows.each_unit(width, f) calls f(row, at) over units, where at.load
// and at.store move one SIMD vector on the CPU and one scalar in CUDA. rows.each_row(f) calls
// f(row, lanes), for sums over a row: lanes.each(width, f(at)) and lanes.sum(width, f(at)).
#pragma once

#include <utility>

#include "cells/activation.h"
#include "core/summands.h"

namespace torch_ext {

enum Weight : int {
  kInputWeight,
  kRecurrentWeight,
  kInputBias,
  kRecurrentBias,
  kPeephole,
  kProjection,
  kProjectionBias,
  kLayerNorm,
  kWeightSlots
};

constexpr int kNone = -1;

// record[target, +width) takes rows [first_row, +width) of a weight times a vector of `depth`.
struct Product {
  int weight, first_row;
  int blocks, block;  // gates, and units per gate
  int depth;
  int source;  // where the vector lies in the record; kNone for the step's input
  int target;

  TE_INLINE int width() const { return blocks * block; }
  TE_INLINE int64_t weight_offset() const { return int64_t(first_row) * depth; }
};

// d_weight[first, +count) is the sum over all steps of gradient[from...] * record[factor...].
struct Reduction {
  int weight, first, count, from;
  int factor = kNone;
  int twin = kNone;  // a second weight with the same gradient

  template <class T>
  Summands<T> summands(const T* gradients, int64_t gradient_stride, const T* records,
                       int64_t record_stride) const {
    return {gradients + from, gradient_stride, factor == kNone ? nullptr : records + factor,
            record_stride};
  }

  // Where the sums go. The first is null only when neither weight is present.
  template <class T>
  std::pair<T*, T*> destinations(T* const* d_weights) const {
    const auto place = [&](int slot) {
      return slot != kNone && d_weights[slot] ? d_weights[slot] + first : nullptr;
    };
    if (!place(weight)) return {place(twin), nullptr};
    return {place(weight), place(twin)};
  }
};

struct Plan {
  int input_size = 0;
  int outputs = 0, cells = 0;  // widths of h and of c
  int state = 0;               // where h, then c, lie in the record
  int record_width = 0, gradient_width = 0;
  int blank = 0, blank_width = 0;  // a stage target that no input product writes: starts at zero
  bool needs_whole_rows = false;   // whether the cell calls each_row
  FixedList<Product, 2> inputs;    // run ahead of the time loop
  FixedList<Product, 2> stages;    // the first one reads h
  FixedList<Reduction, 6> reductions;

  TE_INLINE int state_width(int part) const { return part ? cells : outputs; }
  TE_INLINE int state_width() const { return outputs + cells; }
};

template <class T>
struct ForwardRow {
  T* record;
  T* next;  // h then c
  T* output;

  template <class At, class V>
  TE_INLINE void emit(At at, V h) const {
    at.store(next, h);
    at.store(output, h);
  }
};

template <class T>
struct BackwardRow {
  const T* record;
  T* gradient;
  T* carry;  // the gradient of the outgoing state; the cell leaves that of the incoming one
  const T* d_output;  // may be null

  template <class At>
  TE_INLINE auto d_hidden(At at) const {
    return d_output ? at.load(carry) + at.load(d_output) : at.load(carry);
  }
};

template <class T>
struct CellWeights {
  const T* weights[kWeightSlots] = {};

  template <class At, class V>
  TE_INLINE V plus(At at, V x, Weight bias, int offset) const {
    return weights[bias] ? x + at.load(weights[bias] + offset) : x;
  }

  template <class At, class V>
  TE_INLINE V plus_biases(At at, V x, int offset) const {
    return plus(at, plus(at, x, kInputBias, offset), kRecurrentBias, offset);
  }
};

}  // namespace torch_ext
