// Elementary functions on vectors, accurate to a few units in the last place of the result or, for
// float exponentials, of the argument.
#pragma once

#include <limits>

#include "core/activation.h"
#include "cpu/simd.h"

namespace torch_ext {
namespace cpu {

template <class T>
struct VectorMath {
  using V = Vec<T>;

  static TE_INLINE V exp(V x) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      const auto [n, r] = reduce(x);
      return _mm512_scalef_ps(one_plus_rest(r), n);
    }
#endif
    const Parts e = split_exp(x);
    return e.power * e.rest + e.power;
  }

  static TE_INLINE V expm1(V x) {
    const Parts e = split_exp(x);
    return e.power * e.rest + (e.power - T(1));
  }

  // Through expm1, which keeps the relative error small near zero.
  static TE_INLINE V tanh(V x) {
    const Parts e = split_exp(x, T(2));
    return (e.power * e.rest + (e.power - T(1))) / (e.power * e.rest + (e.power + T(1)));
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
  static constexpr T kLog2E = 1.4426950408889634;

  struct Parts {
    V power, rest;  // e^x = power * (1 + rest), with power a power of two
  };

  // The gates' speed is set by the length of their chains of dependent operations, so the
  // polynomials take their terms in pairs.

  // float: 2^r - 1 for r in [-1/2, 1/2], with the least largest relative error, 2e-8.
  static TE_INLINE V rest(V r) {
    const V square = r * r;
    const V high = (r * T(0.000154035122) + T(0.00133907353)) * square +
                   (r * T(0.00961823761) + T(0.0555035733));
    return (high * square + (r * T(0.240226492) + T(0.693147182))) * r;
  }

  // float: 2^r in the same way, within 1.1e-7.
  static TE_INLINE V one_plus_rest(V r) {
    const V square = r * r;
    const V high =
        (r * T(0.00132647273) + T(0.00967151299)) * square + (r * T(0.0555073358) + T(0.240222424));
    return high * square + (r * T(0.693147004) + T(1));
  }

  static constexpr double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }

  // double: Taylor's terms from kTerm on, over r^kTerm.
  template <int kTerm>
  static TE_INLINE V series(V r, V square) {
    constexpr int kDegree = 13;  // the remainder is below rounding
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
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      return _mm256_min_ps(splat<V>(limit), _mm256_max_ps(splat<V>(-limit), x));
    }
#endif
    return clamp(x, -limit, limit).value;
  }

#if defined(__AVX512F__)
  struct Reduced {
    V whole, fraction;
  };

  // These instructions take infinities, so nothing needs bounds.
  static TE_INLINE Reduced reduce(V x, T rate = 1) {
    const V exponent = x * (rate * kLog2E);
    constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
    return {_mm512_roundscale_ps(exponent, kNearest), _mm512_reduce_ps(exponent, kNearest)};
  }
#endif

  // Of rate * x.
  static TE_INLINE Parts split_exp(V x, T rate = 1) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      const auto [n, r] = reduce(x, rate);
      return {_mm512_scalef_ps(splat<V>(1.f), _mm512_min_ps(splat<V>(kBias - 1.f), n)), rest(r)};
    }
#endif
    // Adding this rounds to an integer and leaves it, biased, in the lowest bits.
    constexpr T kRounder = T(int64_t(3) << (kMantissa - 1)) + kBias;
    x = bound(x, (kBias - 1) / (rate * kLog2E));
    const V rounded = x * (rate * kLog2E) + kRounder, n = rounded - kRounder;
    const V power = (V)((Bits<T>)rounded << kMantissa);
    if constexpr (sizeof(T) == 4) {
      return {power, rest(x * (rate * kLog2E) - n)};
    } else {
      constexpr T kLn2High = 0.693359375, kLn2Low = -2.1219444005469058e-4;
      const V r = rate * x - n * kLn2High - n * kLn2Low, square = r * r;
      return {power, series<2>(r, square) * square + r};
    }
  }
};

}  // namespace cpu

template <>
struct Math<cpu::Vec<float>> : cpu::VectorMath<float> {};
template <>
struct Math<cpu::Vec<double>> : cpu::VectorMath<double> {};

}  // namespace torch_ext
