// The call from ops/ into a backend's SVDF kernels.
#pragma once

#include "core/activation.h"
#include "core/batch.h"
#include "core/precision.h"

namespace torch_ext {

// A sequence's history is the memory - 1 values of its state, then one projected value per step.
template <class T>
struct Svdf {
  Batch batch;
  Steps<const T> input;
  int64_t input_size = 0, units = 0, rank = 0, memory = 0;
  const T* feature_weights = nullptr;  // [filters, input_size]
  const T* time_weights = nullptr;     // [filters, memory]
  const T* bias = nullptr;             // may be null
  Activation<T> activation;
  Precision precision;
  Steps<const bool> reset;  // may be null
  T* saved = nullptr;       // the histories, then the activation's slopes; null in inference

  TE_INLINE int64_t filters() const { return units * rank; }
  TE_INLINE int64_t past() const { return memory - 1; }
  TE_INLINE int64_t history_size() const { return (batch.rows + batch.size * past()) * filters(); }
  TE_INLINE int64_t saved_size() const { return history_size() + batch.rows * units; }
  TE_INLINE T* slopes() const { return saved ? saved + history_size() : nullptr; }

  // How many of the oldest values in step t's window lie before a reset, and so count as zero.
  TE_INLINE int64_t forgotten(int64_t b, int64_t t) const {
    for (int64_t age = 0; reset.data && age < past() && age <= t; ++age) {
      if (*batch.at(reset, b, t - age)) return past() - age;
    }
    return 0;
  }

  // The same for the state that a sequence leaves.
  TE_INLINE int64_t forgotten_at_end(int64_t b, int64_t length) const {
    return greater(0, forgotten(b, length - 1) - 1);
  }

  // A unit's output, from the sum of its filters and its bias.
  template <class V>
  TE_INLINE Sloped<V> activate(V sum) const {
    if (activation.kind == Kind::kIdentity)
      return activation.template usually<Kind::kIdentity>(sum);
    return activation.template usually<Kind::kRelu>(sum);
  }
};

// States are [batch, filters, memory].
template <class T>
struct SvdfForward {
  const T* initial;  // may be null
  Steps<T> output;
  T* final;
};

// Any of these may be null, though the two weights' gradients only together.
template <class T>
struct SvdfBackward {
  Steps<const T> d_output;
  const T* d_final = nullptr;
  Steps<T> d_input;
  T *d_feature_weights = nullptr, *d_time_weights = nullptr, *d_bias = nullptr;
  T* d_initial = nullptr;
};

namespace backend {

template <class T>
void svdf_forward(const Svdf<T>& call, const SvdfForward<T>& io);

template <class T>
void svdf_backward(const Svdf<T>& call, const SvdfBackward<T>& io);

}  // namespace backend
}  // namespace torch_ext
