// NNAPI's LSTM, in three forms: without layer norm, with NNAPI's, and with Ba's. All have
//   i, f, o = gate(argument)     g = candidate(argument)     i = 1 - f when coupled
//   c' = clip(f c + i g)         m = o squash(shown c')      h' = clip(P m + b), or m without P
// and differ in the arguments and in the c' that is shown. A peephole p sees c, but c' for o.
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
    kSums,               // a norm replaces these by their normalised values
    kInputGate = kSums,  // absent when coupled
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
    setup.choose(gate_, activations, 0, 3, clip);
    setup.choose(candidate_, activations, 1, 3, clip);
    setup.choose(squash_, activations, 2, 3);
    cell_clip_ = checked_limit<T>(cell_clip, "cell_clip");
    projection_clip_ = checked_limit<T>(proj_clip, "proj_clip");
    coupled_ = coupled;
    peeps_ = setup.has(kPeephole);
    projects_ = setup.has(kProjection);
    TE_CHECK(projects_ || !setup.has(kProjectionBias), "projection_bias needs a projection");
    norm_ = setup.has(kGain) ? Norm::kNnapi : setup.has(kInputGain) ? Norm::kBa : Norm::kNone;
    const bool ba = norm_ == Norm::kBa;
    for (int slot = kInputGain; slot <= kCellBias; ++slot) {
      TE_CHECK(setup.has(slot) == ba,
               "Ba's layer norm must have its three gains and its bias, and not NNAPI's gain too");
    }
    epsilon_ = layer_norm_epsilon<T>(layer_norm_eps, ba ? kBaEpsilon : kNnapiEpsilon);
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
    gate_ = {};
    candidate_ = {};  // GCC loses track of a value that is copied from squash_
    squash_ = {};
  }

  template <class Units>
  TE_INLINE void forward(int stage, const Units& units) const {
    if (stage == 0) return run<true>(units);
    units.each(outputs_, [&](const auto& u) TE_LAMBDA { u.emit(0, project(u).value); });
  }

  template <class Units>
  TE_INLINE void backward(int stage, const Units& units) const {
    if (stage == 0) return run<false>(units);
    units.each(outputs_, [&](const auto& u) TE_LAMBDA {
      u.set_d(kProjected, take_d_hidden(u) * project(u).slope);
    });
  }

 private:
  enum class Norm : char { kNone, kNnapi, kBa };
  static constexpr FieldSet kAll = ~0u;

  template <bool kForward, class Units>
  TE_INLINE void run(const Units& units) const {
    if (TE_UNLIKELY(norm_ == Norm::kNnapi)) return with_nnapi_norm<kForward>(units);
    if (TE_UNLIKELY(norm_ == Norm::kBa)) return with_ba_norm<kForward>(units);
    without_norm<kForward>(units);
  }

  // argument = W x + R h + p c + b, so its gradient is that of the sum.
  template <bool kForward, class Units>
  TE_INLINE void without_norm(const Units& units) const {
    const auto argument = [&](const auto& u, int gate) TE_LAMBDA {
      return plus_biases(u, plus_peephole(u, u[gate], gate), block(gate));
    };
    const auto shown = [](const auto& u) TE_LAMBDA { return u[kNewCell]; };
    if constexpr (kForward) {
      emit_cell(units, argument);
      emit_output(units, argument, shown);
    } else {
      back_through_output<kSums>(units, argument, shown);
      back_through_peepholes<kSums, kOutputGate>(units);
      back_through_cell<kSums>(units, argument);
      back_through_peepholes<kSums, kInputGate, kForgetGate>(units);
    }
  }

  // argument = LN(W x + R h + p c) gain + b, gate by gate. With a peephole, o's norm waits for c'.
  template <bool kForward, class Units>
  TE_INLINE void with_nnapi_norm(const Units& units) const {
    using EarlyNorm = LayerNorm<kSums, kGates, 1, 0>;
    using LateNorm = LayerNorm<kOutputGate, 1, 1, kOutputGate>;
    const FieldSet early = gates() & ~(FieldSet(peeps_) << kOutputGate);
    const auto sum = [&](const auto& u, int g) TE_LAMBDA { return plus_peephole(u, u[g], g); };
    const auto argument = [&](const auto& u, int gate) TE_LAMBDA {
      return plus_biases(u, u[gate] * u.vector(kGain, block(gate)), block(gate));
    };
    const auto shown = [](const auto& u) TE_LAMBDA { return u[kNewCell]; };
    if constexpr (kForward) {
      EarlyNorm::forward(units, cells_, early, epsilon_, sum);
      emit_cell(units, argument);
      if (peeps_) LateNorm::forward(units, cells_, kAll, epsilon_, sum);
      emit_output(units, argument, shown);
    } else {
      const auto d_normal = [&](const auto& u, int gate) TE_LAMBDA {
        return u.d(kArguments + gate) * u.vector(kGain, block(gate));
      };
      back_through_output<kArguments>(units, argument, shown);
      if (peeps_) LateNorm::template backward<T>(units, cells_, kAll, d_normal);
      back_through_peepholes<kSums, kOutputGate>(units);
      back_through_cell<kArguments>(units, argument);
      EarlyNorm::template backward<T>(units, cells_, early, d_normal);
      back_through_peepholes<kSums, kInputGate, kForgetGate>(units);
    }
  }

  // argument = LN(W x) gain + LN(R h) gain + p c + b, where each norm spans all the gates.
  template <bool kForward, class Units>
  TE_INLINE void with_ba_norm(const Units& units) const {
    using SumNorm = LayerNorm<kSums, 2, kGates, 0>;
    using CellNorm = LayerNorm<kNormalCell, 1, 1, 2>;
    const FieldSet sums = gates() | gates() << kRecurrentSums;
    const auto argument = [&](const auto& u, int gate) TE_LAMBDA {
      const auto sum = u[gate] * u.vector(kInputGain, block(gate)) +
                       u[kRecurrentSums + gate] * u.vector(kRecurrentGain, block(gate));
      return plus_biases(u, plus_peephole(u, sum, gate), block(gate));
    };
    const auto shown = [](const auto& u) TE_LAMBDA {
      return u[kNormalCell] * u.vector(kCellGain, 0) + u.vector(kCellBias, 0);
    };
    if constexpr (kForward) {
      SumNorm::forward(units, cells_, sums, epsilon_);
      emit_cell(units, argument);
      CellNorm::forward(units, cells_, kAll, epsilon_,
                        [](const auto& u, int) TE_LAMBDA { return u[kNewCell]; });
      emit_output(units, argument, shown);
    } else {
      back_through_output<kArguments, kCellArgument>(units, argument, shown);
      CellNorm::template backward<T>(
          units, cells_, kAll,
          [](const auto& u, int) TE_LAMBDA { return u.d(kCellArgument) * u.vector(kCellGain, 0); },
          [](const auto& u, int, auto d) TE_LAMBDA { u.set_carry(1, u.carry(1) + d); });
      back_through_peepholes<kArguments, kOutputGate>(units);
      back_through_cell<kArguments>(units, argument);
      back_through_peepholes<kArguments, kInputGate, kForgetGate>(units);
      SumNorm::template backward<T>(units, cells_, sums, [&](const auto& u, int field) TE_LAMBDA {
        const int gate = field % kGates, gain = kInputGain + field / kGates;
        return u.d(kArguments + gate) * u.vector(gain, block(gate));
      });
    }
  }

  template <class Units, class Argument>
  TE_INLINE void emit_cell(const Units& units, const Argument& argument) const {
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto c = update(u, argument).cell.value;
      u.set(kNewCell, c);
      u.emit(1, c);
    });
  }

  template <class Units, class Argument, class Shown>
  TE_INLINE void emit_output(const Units& units, const Argument& argument, Shown shown) const {
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto m = gate_(argument(u, kOutputGate)).value * squash_(shown(u)).value;
      projects_ ? u.set(kUnprojected, m) : u.emit(0, m);
    });
  }

  // The arguments' gradients start at field kD. Between passes, c's carry is the gradient of c'.
  template <int kD, int kDShown = kNone, class Units, class Argument, class Shown>
  TE_INLINE void back_through_output(const Units& units, Argument argument, Shown shown) const {
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto o = gate_(argument(u, kOutputGate)), y = squash_(shown(u));
      const auto d_m = projects_ ? u.d(kUnprojected) : take_d_hidden(u);
      const auto d_shown = d_m * o.value * y.slope;
      u.set_d(kD + kOutputGate, d_m * y.value * o.slope);
      kDShown == kNone ? u.set_carry(1, u.carry(1) + d_shown) : u.set_d(kDShown, d_shown);
    });
  }

  template <int kD, class Units, class Argument>
  TE_INLINE void back_through_cell(const Units& units, const Argument& argument) const {
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      const auto s = update(u, argument);
      const auto d_c = u.carry(1) * s.cell.slope, d_input = d_c * s.candidate.value;
      const auto d_forget = coupled_ ? d_c * u[kCell] - d_input : d_c * u[kCell];
      if (!coupled_) u.set_d(kD + kInputGate, d_input * s.input.slope);
      u.set_d(kD + kForgetGate, d_forget * s.forget.slope);
      u.set_d(kD + kCandidate, d_c * s.input.value * s.candidate.slope);
      u.set_carry(1, d_c * s.forget.value);
    });
  }

  template <int kD, int kFirstGate, int kLastGate = kFirstGate, class Units>
  TE_INLINE void back_through_peepholes(const Units& units) const {
    if (!TE_UNLIKELY(peeps_)) return;
    units.each(cells_, [&](const auto& u) TE_LAMBDA {
      unroll<kLastGate + 1, kFirstGate>([&](int gate) TE_LAMBDA {
        if (gate == kInputGate && coupled_) return;
        u.set_carry(1, u.carry(1) + u.vector(kPeephole, peephole_block(gate)) * u.d(kD + gate));
      });
    });
  }

  template <class Unit, class Argument>
  TE_INLINE auto update(const Unit& u, const Argument& argument) const {
    struct {
      Sloped<decltype(u[kCell])> input, forget, candidate, cell;
    } s{};
    s.forget = gate_(argument(u, kForgetGate));
    s.input = coupled_ ? decltype(s.input){T(1) - s.forget.value} : gate_(argument(u, kInputGate));
    s.candidate = candidate_(argument(u, kCandidate));
    s.cell = clip(s.forget.value * u[kCell] + s.input.value * s.candidate.value, cell_clip_);
    return s;
  }

  template <class Unit>
  TE_INLINE auto project(const Unit& u) const {
    return clip(plus(u, u[kProjected], kProjectionBias, 0), projection_clip_);
  }

  template <class Unit, class V>
  TE_INLINE V plus_peephole(const Unit& u, V sum, int gate) const {
    if (gate == kCandidate || !peeps_) return sum;
    return sum + u.vector(kPeephole, peephole_block(gate)) * u[peeped_field(gate)];
  }

  TE_INLINE FieldSet gates() const { return field_range(coupled_, kGates - coupled_); }
  TE_INLINE int block(int gate) const { return gate - coupled_; }
  TE_INLINE int peephole_block(int gate) const { return block(gate) - (gate == kOutputGate); }
  static TE_INLINE int peeped_field(int gate) { return gate == kOutputGate ? kNewCell : kCell; }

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

  int cells_ = 0, outputs_ = 0;
  bool coupled_ = false, peeps_ = false, projects_ = false;
  Norm norm_ = Norm::kNone;
  T cell_clip_ = 0, projection_clip_ = 0, epsilon_ = 0;
  Usually<T, Kind::kSigmoid> gate_;
  Usually<T, Kind::kTanh> candidate_, squash_;
};

}  // namespace torch_ext
