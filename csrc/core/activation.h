// Activation functions with their slopes, for a scalar or a SIMD vector V of T.
#pragma once

#include <cmath>

#include "core/common.h"

namespace torch_ext {

// cpu/simd_math.h specialises this for vectors.
template <class V>
struct Math {
  static TE_INLINE V exp(V x) { return std::exp(x); }
  static TE_INLINE V expm1(V x) { return std::expm1(x); }
  static TE_INLINE V log1p(V x) { return std::log1p(x); }
  static TE_INLINE V erf(V x) { return std::erf(x); }
  static TE_INLINE V tanh(V x) { return std::tanh(x); }
};

template <class V>
struct Sloped {
  V value, slope;
};

// Subtracting zero is exact, so this compiles to a plain broadcast.
template <class V, class T>
TE_INLINE V splat(T x) {
  return x - V{};
}

// Every comparison in this file is arranged so that NaN passes through.
template <class V, class T>
TE_INLINE Sloped<V> clamp(V x, T low, T high) {
  const V value = x < low ? splat<V>(low) : x > high ? splat<V>(high) : x;
  return {value, value == x ? splat<V>(T(1)) : V{}};
}

// A limit of zero means none.
template <class V, class T>
TE_INLINE Sloped<V> clip(V x, T limit) {
  if (TE_UNLIKELY(limit > 0)) return clamp(x, -limit, limit);
  return {x, splat<V>(T(1))};
}

// The order is part of the op schemas; torch_ext/_activations.py follows it.
enum class Kind : int {
  kIdentity,
  kLinear,
  kRelu,
  kLeakyRelu,
  kThresholdedRelu,
  kSigmoid,
  kHardSigmoid,
  kTanh,
  kScaledTanh,
  kElu,
  kScaledElu,
  kCelu,
  kSoftsign,
  kSoftplus,
  kParametricSoftplus,
  kShrink,
  kGelu,
  kRelu1,
  kRelu6,
  kCount
};

template <class T>
struct Activation {
  Kind kind = Kind::kIdentity;
  T alpha = 0, beta = 0;
  T limit = 0;  // clips the argument

  // Inlines the kind that this place usually has and calls out for the others, which keeps the
  // loops short without compiling one per combination.
  template <Kind kUsual, class V>
  TE_INLINE Sloped<V> usually(V x) const {
    if (TE_UNLIKELY(kind != kUsual || limit > 0)) return general(*this, x);
    return evaluate(kUsual, x);
  }

 private:
  // By value: a pointer to the cell would put it in a GPU thread's local memory.
  template <class V>
  static TE_RARE Sloped<V> general(Activation own, V x) {
    const Sloped<V> argument = clip(x, own.limit), result = own.evaluate(own.kind, argument.value);
    return {result.value, result.slope * argument.slope};
  }

  template <class V>
  static TE_INLINE V reciprocal(V x) {
#ifdef __CUDA_ARCH__
    // Within two units in the last place, and without the branch that would keep gates apart.
    if constexpr (sizeof(V) == 4) {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
    return T(1) / x;
  }

  template <class V>
  static TE_INLINE Sloped<V> sigmoid(V x) {
    const V y = reciprocal(T(1) + Math<V>::exp(-x));
    return {y, y - y * y};
  }

  template <class V>
  static TE_INLINE Sloped<V> tanh(V x) {
    const V y = Math<V>::tanh(x);
    return {y, T(1) - y * y};
  }

  template <class V>
  static TE_INLINE Sloped<V> softplus(V x) {
    const V tail = Math<V>::log1p(Math<V>::exp(x < T(0) ? x : -x));
    return {x < T(0) ? tail : x + tail, sigmoid(x).value};
  }

  // x above zero, scale * (e^(rate x) - 1) below.
  template <class V>
  static TE_INLINE Sloped<V> elu(V x, T scale, T rate) {
    const V below = scale * Math<V>::expm1(rate * x);
    return {x > T(0) ? x : below, x > T(0) ? splat<V>(T(1)) : rate * (below + scale)};
  }

  template <class V>
  static TE_INLINE Sloped<V> scaled(Sloped<V> y, T outer, T inner) {
    return {outer * y.value, (outer * inner) * y.slope};
  }

  template <class V>
  TE_INLINE Sloped<V> evaluate(Kind which, V x) const {
    const V zero{}, one = splat<V>(T(1)), magnitude = x < T(0) ? -x : x;
    switch (which) {
      case Kind::kLinear:
        return {alpha * x + beta, splat<V>(alpha)};
      case Kind::kRelu:
        return {x <= T(0) ? zero : x, x <= T(0) ? zero : one};
      case Kind::kLeakyRelu:
        return {x <= T(0) ? alpha * x : x, x <= T(0) ? splat<V>(alpha) : one};
      case Kind::kThresholdedRelu:
        return {x <= alpha ? zero : x, x <= alpha ? zero : one};
      case Kind::kSigmoid:
        return sigmoid(x);
      case Kind::kHardSigmoid:
        return scaled(clamp(alpha * x + beta, T(0), T(1)), T(1), alpha);
      case Kind::kTanh:
        return tanh(x);
      case Kind::kScaledTanh:
        return scaled(tanh(beta * x), alpha, beta);
      case Kind::kElu:
        return elu(x, alpha, T(1));
      case Kind::kScaledElu:
        return scaled(elu(x, alpha, T(1)), beta, T(1));
      case Kind::kCelu:
        return elu(x, alpha, T(1) / alpha);
      case Kind::kSoftsign: {
        const V inverse = T(1) / (T(1) + magnitude);
        return {x * inverse, inverse * inverse};
      }
      case Kind::kSoftplus:
        return scaled(softplus(alpha * x), T(1) / alpha, alpha);
      case Kind::kParametricSoftplus:
        return scaled(softplus(beta * x), alpha, beta);
      case Kind::kShrink: {
        const V moved = x < -beta ? x + alpha : x - alpha;
        return {magnitude <= beta ? zero : moved, magnitude <= beta ? zero : one};
      }
      case Kind::kGelu: {
        constexpr T kInverseSqrt2 = 0.70710678118654752, kInverseSqrt2Pi = 0.39894228040143268;
        const V mass = T(0.5) + T(0.5) * Math<V>::erf(kInverseSqrt2 * x);
        return {x * mass, mass + kInverseSqrt2Pi * x * Math<V>::exp(T(-0.5) * x * x)};
      }
      case Kind::kRelu1:
        return clamp(x, T(-1), T(1));
      case Kind::kRelu6:
        return clamp(x, T(0), T(6));
      default:
        return {x, one};
    }
  }
};

// An activation whose kind is kUsual unless the op's options choose another.
template <class T, Kind kUsual>
struct Usually : Activation<T> {
  TE_INLINE Usually(Activation<T> chosen = {kUsual}) : Activation<T>(chosen) {}
  template <class V>
  TE_INLINE Sloped<V> operator()(V x) const {
    return this->template usually<kUsual>(x);
  }
};

}  // namespace torch_ext
