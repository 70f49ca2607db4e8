// NNAPI's LSTM.
//
// Record: [gate sums | projected sum, o * act(c') | c' | 1 / deviation per gate | h | c], where the
// second part needs a projection and the fourth layer norm, which also normalises the sums in
// place. With layer norm a gradient row ends in the gradients of the gates' arguments.
#pragma once

#include "cells/cell.h"

namespace torch_ext {

template <class T>
struct Lstm : CellWeights<T> {
  using Scalar = T;
  using CellWeights<T>::weights;

  Activation<T> gate, candidate, squash;
  T cell_clip = 0, projection_clip = 0;

  // Call once the weights are set.
  void lay_out(int cell_count, int output_count, bool coupled_gates) {
    cells = cell_count;
    outputs = output_count;
    coupled = coupled_gates;
    forget_gate = coupled ? 0 : cells;
    candidate_gate = forget_gate + cells;
    output_gate = candidate_gate + cells;
    projected = output_gate + cells;
    unprojected = projected + outputs;
    new_cell = d_arguments = weights[kProjection] ? unprojected + cells : projected;
    deviations = new_cell + cells;
    hidden = deviations + (weights[kLayerNorm] ? kDeviationRoom : 0);
    old_cell = hidden + outputs;
  }

  Plan plan(int input_size) const {
    const int gates = coupled ? 3 : 4, sums = gates * cells;
    const bool normalised = weights[kLayerNorm];
    Plan plan;
    plan.input_size = input_size;
    plan.outputs = outputs;
    plan.cells = cells;
    plan.state = hidden;
    plan.record_width = old_cell + cells;
    plan.gradient_width = d_arguments + (normalised ? sums : 0);
    plan.needs_whole_rows = normalised;
    plan.inputs.add({kInputWeight, 0, gates, cells, input_size, kNone, 0});
    plan.stages.add({kRecurrentWeight, 0, gates, cells, outputs, hidden, 0});
    plan.reductions.add({kInputBias, 0, sums, d_argument(kInputGate), kNone, kRecurrentBias});
    if (normalised) plan.reductions.add({kLayerNorm, 0, sums, d_arguments, 0});
    if (weights[kPeephole]) {
      if (!coupled) plan.reductions.add({kPeephole, kInputGate, cells, kInputGate, old_cell});
      plan.reductions.add({kPeephole, forget_gate, cells, forget_gate, old_cell});
      plan.reductions.add({kPeephole, peephole_row(output_gate), cells, output_gate, new_cell});
    }
    if (weights[kProjection]) {
      plan.stages.add({kProjection, 0, 1, outputs, cells, unprojected, projected});
      plan.blank = projected;
      plan.blank_width = outputs;
      plan.reductions.add({kProjectionBias, 0, outputs, projected});
    }
    return plan;
  }

  template <class Rows>
  TE_INLINE void forward(int stage, const Rows& rows) const {
    if (stage == 1) {
      rows.each_unit(outputs, [&](const ForwardRow<T>& row, auto at)
                                  TE_LAMBDA { row.emit(at, project(row.record, at).value); });
      return;
    }
    if (weights[kLayerNorm]) normalise(rows, kInputGate, output_gate);
    rows.each_unit(cells, [&](const ForwardRow<T>& row, auto at) TE_LAMBDA {
      const auto c = update(row.record, at).cell.value;
      at.store(row.record + new_cell, c);
      at.store(row.next + outputs, c);
    });
    if (weights[kLayerNorm]) normalise(rows, output_gate, projected);
    rows.each_unit(cells, [&](const ForwardRow<T>& row, auto at) TE_LAMBDA {
      const auto m = gate_at(row.record, at, output_gate).value * squashed(row.record, at).value;
      if (weights[kProjection]) {
        at.store(row.record + unprojected, m);
      } else {
        row.emit(at, m);
      }
    });
  }

  template <class Rows>
  TE_INLINE void backward(int stage, const Rows& rows) const {
    if (stage == 1) {
      rows.each_unit(outputs, [&](const BackwardRow<T>& row, auto at) TE_LAMBDA {
        at.store(row.gradient + projected, take_d_hidden(row, at) * project(row.record, at).slope);
      });
      return;
    }
    rows.each_unit(cells, [&](const BackwardRow<T>& row, auto at) TE_LAMBDA {
      const auto o = gate_at(row.record, at, output_gate), y = squashed(row.record, at);
      const auto d_m =
          weights[kProjection] ? at.load(row.gradient + unprojected) : take_d_hidden(row, at);
      at.store(row.gradient + d_argument(output_gate), d_m * y.value * o.slope);
      at.store(row.carry + outputs, at.load(row.carry + outputs) + d_m * o.value * y.slope);
    });
    back_to_sums(rows, output_gate, projected);
    rows.each_unit(cells, [&](const BackwardRow<T>& row, auto at) TE_LAMBDA {
      const auto s = update(row.record, at);
      const auto d_c = at.load(row.carry + outputs) * s.cell.slope;
      const auto d_input = d_c * s.candidate.value;
      auto d_forget = d_c * at.load(row.record + old_cell);
      if (coupled) {
        d_forget -= d_input;
      } else {
        at.store(row.gradient + d_argument(kInputGate), d_input * s.input.slope);
      }
      at.store(row.gradient + d_argument(forget_gate), d_forget * s.forget.slope);
      at.store(row.gradient + d_argument(candidate_gate), d_c * s.input.value * s.candidate.slope);
      at.store(row.carry + outputs, d_c * s.forget.value);
    });
    back_to_sums(rows, kInputGate, output_gate);
  }

 private:
  static constexpr int kInputGate = 0;       // absent when coupled
  static constexpr int kDeviationRoom = 16;  // four are used; the rest keeps the state aligned

  int cells = 0, outputs = 0;
  bool coupled = false;
  // Offsets into the record. A gate's is also its first row in the weights.
  int forget_gate = 0, candidate_gate = 0, output_gate = 0, projected = 0, unprojected = 0;
  int new_cell = 0, deviations = 0, hidden = 0, old_cell = 0, d_arguments = 0;

  template <class V>
  struct Update {
    Sloped<V> input, forget, candidate, cell;
  };

  TE_INLINE int d_argument(int which) const {
    return weights[kLayerNorm] ? d_arguments + which : which;
  }
  TE_INLINE bool peeps(int which) const { return weights[kPeephole] && which != candidate_gate; }
  TE_INLINE int peephole_row(int which) const {
    return which == output_gate ? candidate_gate : which;
  }

  template <class At>
  TE_INLINE auto sum_at(const T* record, At at, int which) const {
    const auto sum = at.load(record + which);
    if (!peeps(which)) return sum;
    const auto c = at.load(record + (which == output_gate ? new_cell : old_cell));
    return sum + at.load(weights[kPeephole] + peephole_row(which)) * c;
  }

  template <class At>
  TE_INLINE auto argument(const T* record, At at, int which) const {
    const T* gain = weights[kLayerNorm];
    const auto sum =
        gain ? at.load(record + which) * at.load(gain + which) : sum_at(record, at, which);
    return this->plus_biases(at, sum, which);
  }

  template <class At>
  TE_INLINE auto gate_at(const T* record, At at, int which) const {
    return gate.template usually<Kind::kSigmoid>(argument(record, at, which));
  }

  template <class At>
  TE_INLINE auto update(const T* record, At at) const {
    const auto c = at.load(record + old_cell);
    Update<decltype(at.load(record))> s{};
    s.forget = gate_at(record, at, forget_gate);
    if (coupled) {
      s.input.value = T(1) - s.forget.value;
    } else {
      s.input = gate_at(record, at, kInputGate);
    }
    s.candidate = candidate.template usually<Kind::kTanh>(argument(record, at, candidate_gate));
    s.cell = clip(s.forget.value * c + s.input.value * s.candidate.value, cell_clip);
    return s;
  }

  template <class At>
  TE_INLINE auto squashed(const T* record, At at) const {
    return squash.template usually<Kind::kTanh>(at.load(record + new_cell));
  }

  template <class At>
  TE_INLINE auto project(const T* record, At at) const {
    return clip(this->plus(at, at.load(record + projected), kProjectionBias, 0), projection_clip);
  }

  // The incoming h acts only through the recurrent product, so its direct gradient is zero.
  template <class At>
  TE_INLINE auto take_d_hidden(const BackwardRow<T>& row, At at) const {
    const auto d_h = row.d_hidden(at);
    at.store(row.carry, decltype(d_h){});
    return d_h;
  }

  // Replaces the sums of the gates in [first, last) by their normalised values. The variance comes
  // from centred values, because E[x^2] - E[x]^2 cancels.
  template <class Rows>
  TE_INLINE void normalise(const Rows& rows, int first, int last) const {
    constexpr T kEpsilon = 1e-8;
    for (int which = first; which < last; which += cells) {
      const int deviation = deviations + which / cells;
      rows.each_row([&](const ForwardRow<T>& row, auto lanes) TE_LAMBDA {
        const auto sum = [&](auto at) TE_LAMBDA { return sum_at(row.record, at, which); };
        const T mean = lanes.sum(cells, sum) / cells;
        const T squares = lanes.sum(cells, [&](auto at) TE_LAMBDA {
          const auto centred = sum(at) - mean;
          return centred * centred;
        });
        const T scale = T(1) / std::sqrt(squares / cells + kEpsilon);
        lanes.each(cells, [&](auto at) TE_LAMBDA {
          at.store(row.record + which, (sum(at) - mean) * scale);
        });
        lanes.once([&] { row.record[deviation] = scale; });
      });
    }
  }

  // Carries the gradients of the gates in [first, last) through layer norm and the peepholes.
  template <class Rows>
  TE_INLINE void back_to_sums(const Rows& rows, int first, int last) const {
    for (int which = first; which < last; which += cells) {
      if (weights[kLayerNorm]) denormalise(rows, which);
      if (!peeps(which)) continue;
      rows.each_unit(cells, [&](const BackwardRow<T>& row, auto at) TE_LAMBDA {
        const auto peephole = at.load(weights[kPeephole] + peephole_row(which));
        at.store(row.carry + outputs,
                 at.load(row.carry + outputs) + peephole * at.load(row.gradient + which));
      });
    }
  }

  template <class Rows>
  TE_INLINE void denormalise(const Rows& rows, int which) const {
    const int deviation = deviations + which / cells;
    rows.each_row([&](const BackwardRow<T>& row, auto lanes) TE_LAMBDA {
      const T* normal = row.record + which;
      const auto d_normal = [&](auto at) TE_LAMBDA {
        return at.load(row.gradient + d_arguments + which) * at.load(weights[kLayerNorm] + which);
      };
      const T mean = lanes.sum(cells, d_normal) / cells;
      const T along = lanes.sum(cells, [&](auto at) TE_LAMBDA {
        return d_normal(at) * at.load(normal);
      }) / cells;
      lanes.each(cells, [&](auto at) TE_LAMBDA {
        at.store(row.gradient + which,
                 (d_normal(at) - mean - along * at.load(normal)) * row.record[deviation]);
      });
    });
  }
};

}  // namespace torch_ext
