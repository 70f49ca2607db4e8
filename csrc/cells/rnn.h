// Elman's RNN, as in torch.nn and ONNX.
#pragma once

#include "cells/cell.h"

namespace torch_ext {

template <class T>
class Rnn {
 public:
  using Scalar = T;
  static constexpr const char* kName = "rnn";
  static constexpr const char* kOptions = "float[]? activations=None, float clip=0.";
  static constexpr int kStages = 1, kGates = 1, kStates = 1;
  static constexpr const char* kStateNames[] = {"state"};

  enum Slot : int { kSlots = kCommonSlots };
  enum Field : int { kSum, kHidden, kFields };

  void configure(Setup& setup, const ActivationList& activations, double clip) {
    setup.choose(activation_, activations, 0, 1, clip);
    Plan& plan = setup.plan;
    setup.size(kInputWeight, setup.named("input weight"), 0);
    size_ = setup.size(kRecurrentWeight, setup.named("recurrent weight"), 0);
    setup.matrix(kRecurrentWeight, "recurrent weight", size_, size_, "hidden, hidden");
    setup.matrix(kInputWeight, "input weight", size_, plan.input_size, "hidden, input's features");
    setup.vector(kInputBias, "input bias", 1, size_, "hidden");
    setup.vector(kRecurrentBias, "recurrent bias", 1, size_, "hidden");

    plan.add_with_gradient(kSum, 1, size_);
    plan.add_state(kHidden, size_);
    plan.add_input_product(kInputWeight, 0, field_range(kSum));
    plan.add_stage(kRecurrentWeight, 0, kHidden, field_range(kSum));
    plan.add_reduction(kInputBias, 0, field_range(kSum), kNone, kRecurrentBias);
  }

  static constexpr PlainFields kPlain{field_range(kSum), field_range(kSum), 0};

  TE_INLINE void make_plain() {
    activation_ = Activation<T>{activation_.kind == Kind::kRelu ? Kind::kRelu : Kind::kTanh};
  }

  template <class Units>
  TE_INLINE void forward(int, const Units& units) const {
    units.each(size_, [&](const auto& u) TE_LAMBDA { u.emit(0, activate(u).value); });
  }

  template <class Units>
  TE_INLINE void backward(int, const Units& units) const {
    units.each(size_, [&](const auto& u)
                          TE_LAMBDA { u.set_d(kSum, take_d_hidden(u) * activate(u).slope); });
  }

 private:
  template <class Unit>
  TE_INLINE auto activate(const Unit& u) const {
    const auto sum = plus_biases(u, u[kSum], 0);
    if (activation_.kind == Kind::kRelu) return activation_.template usually<Kind::kRelu>(sum);
    return activation_(sum);
  }

  int size_ = 0;
  Usually<T, Kind::kTanh> activation_;
};

}  // namespace torch_ext
