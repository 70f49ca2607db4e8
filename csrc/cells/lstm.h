// NNAPI's LSTM, with Ba's layer norm as an alternative to its own.
//
// Either norm replaces the sums by their normalised values. NNAPI's takes each gate's whole sum,
// peephole included. Ba's takes the input's sums and the recurrent ones, each over all gates, and
// the new c on its way out.
#pragma once

#include "cells/layer_norm.h"

namespace torch_ext {

template <class T>
class Lstm {
 public:
  using Scalar = T;
  static constexpr const char* kName = "lstm";
  static constexpr const char* kOptions =
      "bool coupled=False, float[]? activations=None, float clip=0., float cell_clip=0., "
      "float proj_clip=0., float layer_norm_eps=0., bool return_cells=False";
  static constexpr int kStages = 2, kGates = 4, kStates = 2;
  static constexpr const char* kStateNames[] = {"h", "c"};

  enum Slot : int {
    kPeephole = kCommonSlots,
    kProjection,
    kProjectionBias,
    kGain,  // NNAPI's; the rest are Ba's
    kInputGain,
    kRecurrentGain,
    kCellGain,
    kCellBias,
    kSlots
  };

  enum Field : int {
    kInputGate,  // absent when coupled
    kForgetGate,
    kCandidate,
    kOutputGate,
    kRecurrentSums,  // Ba's, one per gate
    kProjected = kRecurrentSums + kGates,
    kUnprojected,
    kNewCell,
    kNormalCell,  // Ba's
    kHidden,
    kCell,
    kArguments,  // with layer norm, the gradients of what follows the gains
    kCellArgument = kArguments + kGates,
    kFields
  };

  void configure(Setup& setup, bool coupled, const ActivationList& activations, double clip,
                 double cell_clip, double proj_clip, double layer_norm_eps, bool return_cells) {
    gate_ = setup.activation<T>(activations, 0, 3, Kind::kSigmoid, clip);
    candidate_ = setup.activation<T>(activations, 1, 3, Kind::kTanh, clip);
    squash_ = setup.activation<T>(activations, 2, 3, Kind::kTanh);
    cell_clip_ = checked_limit<T>(cell_clip, "cell_clip");
    projection_clip_ = checked_limit<T>(proj_clip, "proj_clip");
    coupled_ = coupled;
    peeps_ = setup.has(kPeephole);
    projects_ = setup.has(kProjection);
    TE_CHECK(projects_ || !setup.has(kProjectionBias), "projection_bias needs a projection");
    norm_ = setup.has(kGain) ? Norm::kNnapi : setup.has(kInputGain) ? Norm::kBa : Norm::kNone;
    for (int slot = kInputGain; slot <= kCellBias; ++slot) {
      TE_CHECK(setup.has(slot) == (norm_ == Norm::kBa),
               "Ba's layer norm must have its three gains and its bias, and not NNAPI's gain too");
    }
    epsilon_ =
        layer_norm_epsilon<T>(layer_norm_eps, norm_ == Norm::kBa ? kBaEpsilon : kNnapiEpsilon);
    declare_weights(setup);
    lay_out(setup.plan);
    setup.plan.outputs += return_cells;
  }

  static constexpr PlainFields kPlain{field_range(kInputGate, kGates),
                                      field_range(kInputGate, kGates), field_range(kNewCell)};

  TE_INLINE void make_plain() {
    coupled_ = peeps_ = projects_ = false;
    norm_ = Norm::kNone;
    cell_clip_ = 0;
    gate_ = {Kind::kSigmoid};
    candidate_ = {Kind::kTanh};  // GCC loses track of a value that is copied from squash_
    squash_ = {Kind::kTanh};
  }

  template <class Units>
  TE_INLINE void forward(int stage, const Units& units) const {
    if (stage == 1) {
      units.each(outputs_, [&](const auto& u) TE_LAMBDA { u.emit(0, project(u).value); });
      return;
    }
    if (TE_UNLIKELY(norm_ == Norm::kBa)) {
      SideNorm::forward(units, cells_, both_sides(), epsilon_,
                        [](const auto& u, auto field) TE_LAMBDA { return u[field]; });
    }
    if (TE_UNLIKELY(norm_ == Norm::kNnapi)) normalise<GateNorm>(units, early_gates());
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto c = update(u).cell.value;
      u.set(kNewCell, c);
      u.emit(1, c);
    });
    if (TE_UNLIKELY(norm_ == Norm::kNnapi && peeps_)) normalise<OutputGateNorm>(units, kAll);
    if (TE_UNLIKELY(norm_ == Norm::kBa)) {
      CellNorm::forward(units, cells_, kAll, epsilon_,
                        [](const auto& u, auto) TE_LAMBDA { return u[kNewCell]; });
    }
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto m = gate<kOutputGate>(u).value * squashed(u).value;
      projects_ ? u.set(kUnprojected, m) : u.emit(0, m);
    });
  }

  // Between the passes, the carry of c holds the gradient of the new c.
  template <class Units>
  TE_INLINE void backward(int stage, const Units& units) const {
    if (stage == 1) {
      units.each(outputs_, [&](const auto& u) TE_LAMBDA {
        u.set_d(kProjected, take_d_hidden(u) * project(u).slope);
      });
      return;
    }
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto o = gate<kOutputGate>(u), y = squashed(u);
      const auto d_m = projects_ ? u.d(kUnprojected) : take_d_hidden(u);
      set_d_argument<kOutputGate>(u, d_m * y.value * o.slope);
      const auto d_squashed = d_m * o.value * y.slope;
      TE_UNLIKELY(norm_ == Norm::kBa) ? u.set_d(kCellArgument, d_squashed)
                                      : add_to_d_cell(u, d_squashed);
    });
    if (TE_UNLIKELY(norm_ == Norm::kBa)) {
      CellNorm::template backward<T>(
          units, cells_, kAll,
          [](const auto& u, auto) TE_LAMBDA { return u.d(kCellArgument) * u.vector(kCellGain, 0); },
          [](const auto& u, auto, auto d) TE_LAMBDA { add_to_d_cell(u, d); });
    }
    if (TE_UNLIKELY(peeps_)) {
      if (norm_ == Norm::kNnapi) denormalise<OutputGateNorm>(units, kAll);
      units.each(cells_, [&](const auto& u) TE_LAMBDA { back_through_peephole<kOutputGate>(u); });
    }
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto s = update(u);
      const auto d_c = u.carry(1) * s.cell.slope, d_input = d_c * s.candidate.value;
      auto d_forget = d_c * u[kCell];
      if (coupled_) {
        d_forget -= d_input;
      } else {
        set_d_argument<kInputGate>(u, d_input * s.input.slope);
      }
      set_d_argument<kForgetGate>(u, d_forget * s.forget.slope);
      set_d_argument<kCandidate>(u, d_c * s.input.value * s.candidate.slope);
      u.set_carry(1, d_c * s.forget.value);
    });
    if (TE_UNLIKELY(norm_ == Norm::kNnapi)) denormalise<GateNorm>(units, early_gates());
    if (TE_UNLIKELY(norm_ == Norm::kBa)) denormalise<SideNorm>(units, both_sides());
    if (TE_UNLIKELY(peeps_)) {
      units.each(cells_, [&](const auto& u) TE_LAMBDA {
        if (!coupled_) back_through_peephole<kInputGate>(u);
        back_through_peephole<kForgetGate>(u);
      });
    }
  }

 private:
  enum class Norm : char { kNone, kNnapi, kBa };
  using GateNorm = LayerNorm<kInputGate, kGates, 1, 0>;
  using OutputGateNorm = LayerNorm<kOutputGate, 1, 1, kOutputGate>;
  using SideNorm = LayerNorm<kInputGate, 2, kGates, 0>;
  using CellNorm = LayerNorm<kNormalCell, 1, 1, 2>;
  static constexpr FieldSet kAll = ~0u;

  template <class V>
  struct Update {
    Sloped<V> input, forget, candidate, cell;
  };

  void declare_weights(Setup& setup) {
    const int gates = kGates - coupled_;
    const Name recurrent = setup.named("recurrent weight");
    setup.size(kInputWeight, setup.named("input weight"), 0);
    const int sums = setup.size(kRecurrentWeight, recurrent, 0);
    TE_CHECK(sums % gates == 0, recurrent, " must have ", gates,
             " * cells rows with coupled=", coupled_ ? "True" : "False", ", got ", sums);
    cells_ = sums / gates;
    outputs_ = projects_ ? setup.size(kProjection, setup.named("projection"), 0) : cells_;
    setup.matrix(kRecurrentWeight, "recurrent weight", sums, outputs_, "gates * cells, outputs");
    setup.matrix(kInputWeight, "input weight", sums, setup.plan.input_size,
                 "gates * cells, input's features");
    setup.vector(kInputBias, "bias", gates, cells_, "gates * cells");
    setup.vector(kRecurrentBias, "recurrent bias", gates, cells_, "gates * cells");
    setup.vector(kPeephole, "peephole", gates - 1, cells_, "(gates - 1) * cells");
    setup.matrix(kProjection, "projection", outputs_, cells_, "outputs, cells");
    setup.vector(kProjectionBias, "projection_bias", 1, outputs_, "outputs");
    setup.vector(kGain, "layer_norm", gates, cells_, "gates * cells");
    setup.vector(kInputGain, "input gain", gates, cells_, "gates * cells");
    setup.vector(kRecurrentGain, "recurrent gain", gates, cells_, "gates * cells");
    setup.vector(kCellGain, "cell gain", 1, cells_, "cells");
    setup.vector(kCellBias, "cell bias", 1, cells_, "cells");
  }

  void lay_out(Plan& plan) const {
    const int first = coupled_, count = kGates - coupled_;
    const bool ba = norm_ == Norm::kBa, normalised = norm_ != Norm::kNone;
    plan.add_with_gradient(first, count, cells_);
    if (ba) plan.add_with_gradient(kRecurrentSums + first, count, cells_);
    if (projects_) {
      plan.add_with_gradient(kProjected, 1, outputs_);
      plan.add_with_gradient(kUnprojected, 1, cells_);
    }
    plan.add_recorded(kNewCell, 1 + ba, cells_);
    if (normalised) {
      plan.add_gradient(kArguments + first, count + ba, cells_);
      plan.add_scalars();
    }
    plan.add_state(kHidden, outputs_);
    plan.add_state(kCell, cells_);

    plan.add_input_product(kInputWeight, 0, gates());
    plan.add_stage(kRecurrentWeight, 0, kHidden, gates() << (ba ? kRecurrentSums : 0));
    const FieldSet d_arguments = gates() << (normalised ? kArguments : 0);
    plan.add_reduction(kInputBias, 0, d_arguments, kNone, kRecurrentBias);
    if (normalised) plan.add_reduction(ba ? kInputGain : kGain, 0, d_arguments, first);
    if (ba) {
      plan.add_reduction(kRecurrentGain, 0, d_arguments, kRecurrentSums + first);
      plan.add_reduction(kCellGain, 0, field_range(kCellArgument), kNormalCell);
      plan.add_reduction(kCellBias, 0, field_range(kCellArgument));
    }
    for (int gate = first; peeps_ && gate < kGates; ++gate) {
      if (gate == kCandidate) continue;
      plan.add_reduction(kPeephole, peephole_block(gate), field_range(gate + (ba ? kArguments : 0)),
                         peeped_field(gate));
    }
    if (projects_) {
      plan.add_stage(kProjection, 0, kUnprojected, field_range(kProjected), /*recurrent=*/false);
      plan.add_reduction(kProjectionBias, 0, field_range(kProjected));
    }
  }

  TE_INLINE FieldSet gates() const { return field_range(coupled_, kGates - coupled_); }
  TE_INLINE FieldSet both_sides() const { return gates() | gates() << kRecurrentSums; }
  // The gates that do not wait for the new c.
  TE_INLINE FieldSet early_gates() const { return gates() & ~(FieldSet(peeps_) << kOutputGate); }

  TE_INLINE int block(int gate) const { return gate - coupled_; }
  TE_INLINE int peephole_block(int gate) const { return block(gate) - (gate == kOutputGate); }
  static TE_INLINE constexpr int peeped_field(int gate) {
    return gate == kOutputGate ? kNewCell : kCell;
  }

  template <int kGate, class Unit, class V>
  TE_INLINE V plus_peephole(const Unit& u, V sum) const {
    if (kGate == kCandidate || !peeps_) return sum;
    return sum + u.vector(kPeephole, peephole_block(kGate)) * u[peeped_field(kGate)];
  }

  template <int kGate, class Unit>
  TE_INLINE auto argument(const Unit& u) const {
    auto sum = u[kGate];
    if (TE_UNLIKELY(norm_ == Norm::kBa)) {
      sum = sum * u.vector(kInputGain, block(kGate)) +
            u[kRecurrentSums + kGate] * u.vector(kRecurrentGain, block(kGate));
    }
    sum = TE_UNLIKELY(norm_ == Norm::kNnapi) ? sum * u.vector(kGain, block(kGate))
                                             : plus_peephole<kGate>(u, sum);
    return plus_biases(u, sum, block(kGate));
  }

  template <int kGate, class Unit>
  TE_INLINE auto gate(const Unit& u) const {
    return gate_.template usually<Kind::kSigmoid>(argument<kGate>(u));
  }

  template <class Unit>
  TE_INLINE auto update(const Unit& u) const {
    const auto c = u[kCell];
    Update<decltype(u[kCell])> s{};
    s.forget = gate<kForgetGate>(u);
    if (coupled_) {
      s.input.value = T(1) - s.forget.value;
    } else {
      s.input = gate<kInputGate>(u);
    }
    s.candidate = candidate_.template usually<Kind::kTanh>(argument<kCandidate>(u));
    s.cell = clip(s.forget.value * c + s.input.value * s.candidate.value, cell_clip_);
    return s;
  }

  template <class Unit>
  TE_INLINE auto squashed(const Unit& u) const {
    return squash_.template usually<Kind::kTanh>(TE_UNLIKELY(norm_ == Norm::kBa)
                                                     ? u[kNormalCell] * u.vector(kCellGain, 0) +
                                                           u.vector(kCellBias, 0)
                                                     : u[kNewCell]);
  }

  template <class Unit>
  TE_INLINE auto project(const Unit& u) const {
    return clip(plus(u, u[kProjected], kProjectionBias, 0), projection_clip_);
  }

  // NNAPI's form.
  template <class Piece, class Units>
  TE_INLINE void normalise(const Units& units, FieldSet fields) const {
    Piece::forward(units, cells_, fields, epsilon_, [&](const auto& u, auto gate) TE_LAMBDA {
      return plus_peephole<decltype(gate)::value>(u, u[gate]);
    });
  }

  // From the gradients of the arguments to those of the sums, in either form.
  template <class Piece, class Units>
  TE_INLINE void denormalise(const Units& units, FieldSet fields) const {
    const auto d_normal = [&](const auto& u, auto field) TE_LAMBDA {
      const int gate = field % kGates;
      const int gain = !std::is_same_v<Piece, SideNorm> ? kGain : kInputGain + field / kGates;
      return u.d(kArguments + gate) * u.vector(gain, block(gate));
    };
    Piece::template backward<T>(units, cells_, fields, d_normal,
                                [](const auto& u, auto field, auto d)
                                    TE_LAMBDA { u.set_d(field, d); });
  }

  // Without layer norm, the gradient of an argument is that of its sum.
  template <int kGate, class Unit, class V>
  TE_INLINE void set_d_argument(const Unit& u, V d) const {
    TE_UNLIKELY(norm_ != Norm::kNone) ? u.set_d(kArguments + kGate, d) : u.set_d(kGate, d);
  }

  template <class Unit, class V>
  static TE_INLINE void add_to_d_cell(const Unit& u, V d) {
    u.set_carry(1, u.carry(1) + d);
  }

  template <int kGate, class Unit>
  TE_INLINE void back_through_peephole(const Unit& u) const {
    const auto d_sum = norm_ == Norm::kBa ? u.d(kArguments + kGate) : u.d(kGate);
    add_to_d_cell(u, u.vector(kPeephole, peephole_block(kGate)) * d_sum);
  }

  int cells_ = 0, outputs_ = 0;
  bool coupled_ = false, peeps_ = false, projects_ = false;
  Norm norm_ = Norm::kNone;
  T cell_clip_ = 0, projection_clip_ = 0, epsilon_ = 0;
  Activation<T> gate_, candidate_, squash_;
};

}  // namespace torch_ext
