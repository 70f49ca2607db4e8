// DirectML's GRU.
//
// With linear_before_reset, kInner is the candidate's recurrent product and one stage suffices.
// Without, it is r * h, the source of a second. Under Ba's layer norm the gates' recurrent sums
// have fields of their own, and all six sums are normalised in place.
#pragma once

#include "cells/layer_norm.h"

namespace torch_ext {

template <class T>
class Gru {
 public:
  using Scalar = T;
  static constexpr const char* kName = "gru";
  static constexpr const char* kOptions =
      "bool final_only=False, bool linear_before_reset=True, bool reset_gate_first=True, "
      "float[]? activations=None, float clip=0., float layer_norm_eps=0.";
  static constexpr int kStages = 2, kGates = 3, kStates = 1;
  static constexpr const char* kStateNames[] = {"state"};

  enum Slot : int { kInputGain = kCommonSlots, kRecurrentGain, kSlots };

  // ONNX and torch.nn order the two gates differently.
  enum Field : int {
    kCandidate,
    kGate,
    kRecurrentGate = kGate + 2,
    kInner = kRecurrentGate + 2,
    kHidden,
    kCandidateArgument,  // with layer norm, the gradients of what follows the gains
    kGateArgument,
    kInnerArgument = kGateArgument + 2,
    kFields
  };

  void configure(Setup& setup, bool final_only, bool linear_before_reset, bool reset_gate_first,
                 const ActivationList& activations, double clip, double layer_norm_eps) {
    setup.choose(gate_, activations, 0, 2, clip);
    setup.choose(candidate_, activations, 1, 2, clip);
    epsilon_ = layer_norm_epsilon<T>(layer_norm_eps, kBaEpsilon);
    linear_before_reset_ = linear_before_reset;
    reset_gate_first_ = reset_gate_first;
    normalised_ = setup.has(kInputGain);
    TE_CHECK(setup.has(kRecurrentGain) == normalised_,
             "layer norm must have both of its gains, got one");
    TE_CHECK(linear_before_reset || !normalised_, "layer norm needs linear_before_reset=True");

    setup.size(kInputWeight, "weight", 0);
    size_ = setup.size(kRecurrentWeight, "recurrence", 1);
    setup.matrix(kRecurrentWeight, "recurrence", 3 * size_, size_, "3 * hidden, hidden");
    setup.matrix(kInputWeight, "weight", 3 * size_, setup.plan.input_size,
                 "3 * hidden, input's features");
    setup.vector(kInputBias, "input bias", 3, size_, "3 * hidden");
    setup.vector(kRecurrentBias, "recurrent bias", 3, size_, "3 * hidden");
    setup.vector(kInputGain, "input gain", 3, size_, "3 * hidden");
    setup.vector(kRecurrentGain, "recurrent gain", 3, size_, "3 * hidden");
    lay_out(setup.plan);
    setup.plan.outputs = !final_only;
  }

  static constexpr PlainFields kPlain{field_range(kCandidate, 3),
                                      field_range(kGate, 2) | field_range(kInner), 0};

  TE_INLINE void make_plain() {
    linear_before_reset_ = true;
    normalised_ = false;
    gate_ = {};
    candidate_ = {};
  }

  template <class Units>
  TE_INLINE void forward(int stage, const Units& units) const {
    if (stage == 0 && !linear_before_reset_) {
      units.each(size_, [&](const auto& u) TE_LAMBDA {
        u.set(kInner, gate(u, reset_block()).value * u[kHidden]);
      });
      return;
    }
    if (TE_UNLIKELY(normalised_)) Norm::forward(units, size_, kSums, epsilon_);
    units.each(size_, [&](const auto& u) TE_LAMBDA {
      const auto s = evaluate(u);
      u.emit(0, (T(1) - s.update.value) * s.candidate.value + s.update.value * u[kHidden]);
    });
  }

  template <class Units>
  TE_INLINE void backward(int stage, const Units& units) const {
    if (stage == 0 && !linear_before_reset_) {
      units.each(size_, [&](const auto& u) TE_LAMBDA {
        const auto r = gate(u, reset_block());
        const auto d_inner = u.d(kInner);
        set_d_gate(u, reset_block(), d_inner * u[kHidden] * r.slope);
        u.set_carry(0, u.carry(0) + d_inner * r.value);
      });
      return;
    }
    units.each(size_, [&](const auto& u) TE_LAMBDA {
      const auto s = evaluate(u);
      const auto d_h = d_hidden(u), h = u[kHidden];
      const auto d_sum = d_h * (T(1) - s.update.value) * s.candidate.slope;
      set_d<kCandidate, kCandidateArgument>(u, d_sum);
      set_d_gate(u, !reset_block(), d_h * (h - s.candidate.value) * s.update.slope);
      u.set_carry(0, d_h * s.update.value);
      if (linear_before_reset_) {
        set_d_gate(u, reset_block(), d_sum * s.recurrent * s.reset.slope);
        set_d<kInner, kInnerArgument>(u, d_sum * s.reset.value);
      }
    });
    if (TE_UNLIKELY(normalised_)) denormalise(units);
  }

 private:
  using Norm = LayerNorm<kCandidate, 2, 3, 0>;
  static constexpr FieldSet kSums = field_range(kCandidate, 6);
  static constexpr int kCandidateBlock = 2;

  template <class V>
  struct Gates {
    Sloped<V> update, reset, candidate;
    V recurrent;  // what the reset gate scales, with linear_before_reset
  };

  void lay_out(Plan& plan) const {
    plan.add_with_gradient(kCandidate, 3, size_);
    if (normalised_) plan.add_with_gradient(kRecurrentGate, 2, size_);
    plan.add_with_gradient(kInner, 1, size_);
    if (normalised_) {
      plan.add_gradient(kCandidateArgument, 4, size_);
      plan.add_scalars();
    }
    plan.add_state(kHidden, size_);

    const FieldSet gates = field_range(kGate, 2), candidate = field_range(kCandidate);
    plan.add_input_product(kInputWeight, kCandidateBlock * size_, candidate);
    plan.add_input_product(kInputWeight, 0, gates);
    const FieldSet d_gates = normalised_ ? field_range(kGateArgument, 2) : gates;
    plan.add_reduction(kInputBias, 0, d_gates, kNone, kRecurrentBias);
    if (!linear_before_reset_) {
      plan.add_stage(kRecurrentWeight, 0, kHidden, gates);
      plan.add_stage(kRecurrentWeight, kCandidateBlock * size_, kInner, candidate);
      plan.add_reduction(kInputBias, kCandidateBlock, candidate, kNone, kRecurrentBias);
      return;
    }
    const FieldSet d_candidate = field_range(normalised_ ? kCandidateArgument : kCandidate);
    const FieldSet d_inner = field_range(normalised_ ? kInnerArgument : kInner);
    plan.add_stage(kRecurrentWeight, 0, kHidden,
                   field_range(kRecurrentGate, 3) | (normalised_ ? 0 : gates));
    plan.add_reduction(kInputBias, kCandidateBlock, d_candidate);
    plan.add_reduction(kRecurrentBias, kCandidateBlock, d_inner);
    if (!normalised_) return;
    plan.add_reduction(kInputGain, 0, d_gates, kGate);
    plan.add_reduction(kInputGain, kCandidateBlock, d_candidate, kCandidate);
    plan.add_reduction(kRecurrentGain, 0, d_gates | d_inner, kRecurrentGate);
  }

  TE_INLINE int reset_block() const { return !reset_gate_first_; }

  template <class Unit, class V>
  TE_INLINE V gained(const Unit& u, V sum, int gain, int block) const {
    return TE_UNLIKELY(normalised_) ? sum * u.vector(gain, block) : sum;
  }

  template <class Unit>
  TE_INLINE auto gate(const Unit& u, int block) const {
    auto sum = gained(u, block ? u[kGate + 1] : u[kGate], kInputGain, block);
    if (TE_UNLIKELY(normalised_)) {
      sum += gained(u, block ? u[kRecurrentGate + 1] : u[kRecurrentGate], kRecurrentGain, block);
    }
    return gate_(plus_biases(u, sum, block));
  }

  template <class Unit>
  TE_INLINE auto evaluate(const Unit& u) const {
    auto sum = gained(u, u[kCandidate], kInputGain, kCandidateBlock);
    sum = plus(u, sum, kInputBias, kCandidateBlock);
    Gates<decltype(sum)> s{};
    if (linear_before_reset_) {
      s.reset = gate(u, reset_block());
      s.recurrent = gained(u, u[kInner], kRecurrentGain, kCandidateBlock);
      s.recurrent = plus(u, s.recurrent, kRecurrentBias, kCandidateBlock);
      sum += s.reset.value * s.recurrent;
    } else {
      sum = plus(u, sum, kRecurrentBias, kCandidateBlock);
    }
    s.update = gate(u, !reset_block());
    s.candidate = candidate_(sum);
    return s;
  }

  // Without layer norm, the gradient of an argument is that of its sum.
  template <int kSum, int kArgument, class Unit, class V>
  TE_INLINE void set_d(const Unit& u, V d) const {
    TE_UNLIKELY(normalised_) ? u.set_d(kArgument, d) : u.set_d(kSum, d);
  }

  template <class Unit, class V>
  TE_INLINE void set_d_gate(const Unit& u, int block, V d) const {
    block ? set_d<kGate + 1, kGateArgument + 1>(u, d) : set_d<kGate, kGateArgument>(u, d);
  }

  template <class Units>
  TE_INLINE void denormalise(const Units& units) const {
    const auto d_normal = [](const auto& u, auto field) TE_LAMBDA {
      if (field >= kRecurrentGate) {
        return u.d(kGateArgument + field - kRecurrentGate) *
               u.vector(kRecurrentGain, field - kRecurrentGate);
      }
      return u.d(kCandidateArgument + field) *
             u.vector(kInputGain, field == kCandidate ? kCandidateBlock : field - kGate);
    };
    Norm::template backward<T>(units, size_, kSums, d_normal);
  }

  int size_ = 0;
  bool linear_before_reset_ = false, reset_gate_first_ = false, normalised_ = false;
  T epsilon_ = 0;
  Usually<T, Kind::kSigmoid> gate_;
  Usually<T, Kind::kTanh> candidate_;
};

}  // namespace torch_ext
