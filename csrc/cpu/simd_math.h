// Elementary functions on vectors, accurate to a few units in the last place.
#pragma once

#include <limits>

#include "cells/activation.h"
#include "cpu/simd.h"

namespace torch_ext {
namespace cpu {

template <class T>
struct VectorMath {
  using V = Vec<T>;

  static TE_INLINE V exp(V x) {
    const Parts e = split_exp(x);
    return e.power * e.rest + e.power;
  }

  static TE_INLINE V expm1(V x) {
    const Parts e = split_exp(x);
    return e.power * e.rest + (e.power - T(1));
  }

  // Through expm1, which keeps the relative error small near zero.
  static TE_INLINE V tanh(V x) {
    const V e = expm1(x + x);
    return e / (e + T(2));
  }

  // Only softplus and GELU need these two.
  static TE_INLINE V log1p(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::log1p(x[lane]);
    return x;
  }

  static TE_INLINE V erf(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::erf(x[lane]);
    return x;
  }

 private:
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr int kDegree = sizeof(T) == 4 ? 7 : 13;  // Taylor's remainder is below rounding

  struct Parts {
    V power, rest;  // e^x = power * (1 + rest), with power a power of two
  };

  static constexpr double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }

  // The terms from kTerm on, over r^kTerm. Taking them in pairs halves the chain of dependent
  // operations, which is what limits the gates' speed.
  template <int kTerm>
  static TE_INLINE V series(V r, V square) {
    constexpr T kFirst = 1 / factorial(kTerm), kSecond = 1 / factorial(kTerm + 1);
    const V pair = r * kSecond + kFirst;
    if constexpr (kTerm + 1 == kDegree) {
      return pair;
    } else {
      return series<kTerm + 2>(r, square) * square + pair;
    }
  }

  // GCC turns the portable form into compares and blends. NaN passes through both.
  static TE_INLINE V bound(V x, T limit) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      return _mm512_min_ps(splat<V>(limit), _mm512_max_ps(splat<V>(-limit), x));
    }
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      return _mm256_min_ps(splat<V>(limit), _mm256_max_ps(splat<V>(-limit), x));
    }
#endif
    return clamp(x, -limit, limit).value;
  }

  static TE_INLINE Parts split_exp(V x) {
    constexpr T kLog2E = 1.4426950408889634, kLn2High = 0.693359375;
    constexpr T kLn2Low = -2.1219444005469058e-4;
    // Adding this rounds to an integer and leaves it, biased, in the lowest bits.
    constexpr T kRounder = T(int64_t(3) << (kMantissa - 1)) + kBias;
    x = bound(x, (kBias - 1) / kLog2E);
    const V rounded = x * kLog2E + kRounder, n = rounded - kRounder;
    const V r = x - n * kLn2High - n * kLn2Low, square = r * r;
    return {(V)((Bits<T>)rounded << kMantissa), series<2>(r, square) * square + r};
  }
};

}  // namespace cpu

template <>
struct Math<cpu::Vec<float>> : cpu::VectorMath<float> {};
template <>
struct Math<cpu::Vec<double>> : cpu::VectorMath<double> {};

}  // namespace torch_ext
