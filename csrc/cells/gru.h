// DirectML's GRU.
//
// Record: [candidate sum | the two gate sums | inner | h]. With linear_before_reset, inner is the
// candidate's recurrent product and one stage suffices. Without, it is r * h, the source of a
// second.
#pragma once

#include "cells/cell.h"

namespace torch_ext {

template <class T>
struct Gru : CellWeights<T> {
  using Scalar = T;

  int size = 0;
  int update_row = 0, reset_row = 0;  // in the weights: ONNX and torch.nn order them differently
  bool linear_before_reset = false;
  Activation<T> gate, candidate;

  Plan plan(int input_size) const {
    Plan plan;
    plan.input_size = input_size;
    plan.outputs = size;
    plan.state = plan.gradient_width = hidden();
    plan.record_width = hidden() + size;
    plan.inputs.add({kInputWeight, candidate_row(), 1, size, input_size, kNone, 0});
    plan.inputs.add({kInputWeight, 0, 2, size, input_size, kNone, gates()});
    plan.stages.add({kRecurrentWeight, 0, 2 + linear_before_reset, size, size, hidden(), gates()});
    plan.reductions.add({kInputBias, 0, 2 * size, gates(), kNone, kRecurrentBias});
    if (linear_before_reset) {
      plan.blank = inner();
      plan.blank_width = size;
      plan.reductions.add({kInputBias, candidate_row(), size, 0});
      plan.reductions.add({kRecurrentBias, candidate_row(), size, inner()});
    } else {
      plan.stages.add({kRecurrentWeight, candidate_row(), 1, size, size, inner(), 0});
      plan.reductions.add({kInputBias, candidate_row(), size, 0, kNone, kRecurrentBias});
    }
    return plan;
  }

  template <class Rows>
  TE_INLINE void forward(int stage, const Rows& rows) const {
    if (stage == 0 && !linear_before_reset) {
      rows.each_unit(size, [&](const ForwardRow<T>& row, auto at) TE_LAMBDA {
        const auto r = gate_at(row.record, at, reset_row).value;
        at.store(row.record + inner(), r * at.load(row.record + hidden()));
      });
      return;
    }
    rows.each_unit(size, [&](const ForwardRow<T>& row, auto at) TE_LAMBDA {
      const auto s = evaluate(row.record, at);
      const auto h = at.load(row.record + hidden());
      row.emit(at, (T(1) - s.update.value) * s.candidate.value + s.update.value * h);
    });
  }

  template <class Rows>
  TE_INLINE void backward(int stage, const Rows& rows) const {
    if (stage == 0 && !linear_before_reset) {
      rows.each_unit(size, [&](const BackwardRow<T>& row, auto at) TE_LAMBDA {
        const auto r = gate_at(row.record, at, reset_row);
        const auto d_inner = at.load(row.gradient + inner()), h = at.load(row.record + hidden());
        at.store(row.gradient + gates() + reset_row, d_inner * h * r.slope);
        at.store(row.carry, at.load(row.carry) + d_inner * r.value);
      });
      return;
    }
    rows.each_unit(size, [&](const BackwardRow<T>& row, auto at) TE_LAMBDA {
      const auto s = evaluate(row.record, at);
      const auto d_h = row.d_hidden(at), h = at.load(row.record + hidden());
      const auto d_sum = d_h * (T(1) - s.update.value) * s.candidate.slope;
      at.store(row.gradient, d_sum);
      at.store(row.gradient + gates() + update_row, d_h * (h - s.candidate.value) * s.update.slope);
      at.store(row.carry, d_h * s.update.value);
      if (linear_before_reset) {
        at.store(row.gradient + gates() + reset_row, d_sum * s.recurrent * s.reset.slope);
        at.store(row.gradient + inner(), d_sum * s.reset.value);
      }
    });
  }

 private:
  template <class V>
  struct Gates {
    Sloped<V> update, reset, candidate;
    V recurrent;  // what the reset gate scales, with linear_before_reset
  };

  TE_INLINE int candidate_row() const { return 2 * size; }
  TE_INLINE int gates() const { return size; }
  TE_INLINE int inner() const { return 3 * size; }
  TE_INLINE int hidden() const { return 4 * size; }

  template <class At>
  TE_INLINE auto gate_at(const T* record, At at, int weight_row) const {
    const auto sum = this->plus_biases(at, at.load(record + gates() + weight_row), weight_row);
    return gate.template usually<Kind::kSigmoid>(sum);
  }

  template <class At>
  TE_INLINE auto evaluate(const T* record, At at) const {
    auto sum = this->plus(at, at.load(record), kInputBias, candidate_row());
    Gates<decltype(sum)> s{};
    if (linear_before_reset) {
      s.reset = gate_at(record, at, reset_row);
      s.recurrent = this->plus(at, at.load(record + inner()), kRecurrentBias, candidate_row());
      sum += s.reset.value * s.recurrent;
    } else {
      sum = this->plus(at, sum, kRecurrentBias, candidate_row());
    }
    s.update = gate_at(record, at, update_row);
    s.candidate = candidate.template usually<Kind::kTanh>(sum);
    return s;
  }
};

}  // namespace torch_ext
