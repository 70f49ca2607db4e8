// What a step program's maps compute, for a scalar or a SIMD vector V of T, with torch's results at
// infinities and NaN.
#pragma once

#include "core/activation.h"
#include "program/graph.h"

namespace torch_ext::program {

// cpu/elementary.h specialises this for vectors. Unlike Math, it holds on the whole range.
template <class V>
struct Elementary {
  static TE_INLINE V abs(V x) { return std::fabs(x); }
  static TE_INLINE V floor(V x) { return std::floor(x); }
  static TE_INLINE V round(V x) { return std::rint(x); }
  static TE_INLINE V trunc(V x) { return std::trunc(x); }
  static TE_INLINE V exp(V x) { return std::exp(x); }
  static TE_INLINE V expm1(V x) { return std::expm1(x); }
  static TE_INLINE V log(V x) { return std::log(x); }
  static TE_INLINE V log1p(V x) { return std::log1p(x); }
  static TE_INLINE V sqrt(V x) { return std::sqrt(x); }
  static TE_INLINE V sin(V x) { return std::sin(x); }
  static TE_INLINE V cos(V x) { return std::cos(x); }
  static TE_INLINE V erf(V x) { return std::erf(x); }
  static TE_INLINE V pow(V x, V y) { return std::pow(x, y); }

  template <class Function>
  static TE_INLINE V each_lane(V x, V y, const Function& function) {
    return function(x, y);
  }
};

// To the nearest number of a float type with that many digits and that largest exponent.
template <class T>
TE_INLINE T narrowed(T x, int digits, int max_exponent) {
  int exponent = 0;
  std::frexp(x, &exponent);
  const int shift = digits - greater(exponent, 3 - max_exponent);
  const T rounded = std::ldexp(std::rint(std::ldexp(x, shift)), -shift);
  return std::fabs(rounded) * T(0.5) >= std::ldexp(T(1), max_exponent - 1) ? x * T(INFINITY)
                                                                           : rounded;
}

// The maps that are too rare to be worth vector code.
template <Op kOp>
struct RareMap {
  template <class T>
  TE_INLINE T operator()(T a, [[maybe_unused]] T b) const {
    if constexpr (kOp == Op::kErfc) return std::erfc(a);
    if constexpr (kOp == Op::kAsin) return std::asin(a);
    if constexpr (kOp == Op::kAcos) return std::acos(a);
    if constexpr (kOp == Op::kAsinh) return std::asinh(a);
    if constexpr (kOp == Op::kAcosh) return std::acosh(a);
    if constexpr (kOp == Op::kToFloat32) return float(a);
    if constexpr (kOp == Op::kToBFloat16) return narrowed(a, 8, 128);
    if constexpr (kOp == Op::kToFloat16) return narrowed(a, 11, 16);
    if constexpr (kOp == Op::kFmod) return std::fmod(a, b);
    if constexpr (kOp == Op::kAtan2) return std::atan2(a, b);
  }
};

// Truth is 1 and falsehood 0.
template <Op kOp, class T, class V>
TE_INLINE V map(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
  using F = Elementary<V>;
  [[maybe_unused]] const V zero{}, one = splat<V>(T(1));
  // clang-format off
  if constexpr (kOp == Op::kCopy) return a;
  else if constexpr (kOp == Op::kAbs) return F::abs(a);
  else if constexpr (kOp == Op::kSign) return a > zero ? one : a < zero ? -one : zero;
  else if constexpr (kOp == Op::kFloor) return F::floor(a);
  else if constexpr (kOp == Op::kRound) return F::round(a);
  else if constexpr (kOp == Op::kTrunc) return F::trunc(a);
  else if constexpr (kOp == Op::kExp) return F::exp(a);
  else if constexpr (kOp == Op::kExpm1) return F::expm1(a);
  else if constexpr (kOp == Op::kLog) return F::log(a);
  else if constexpr (kOp == Op::kLog1p) return F::log1p(a);
  else if constexpr (kOp == Op::kSqrt) return F::sqrt(a);
  else if constexpr (kOp == Op::kSin) return F::sin(a);
  else if constexpr (kOp == Op::kCos) return F::cos(a);
  else if constexpr (kOp == Op::kTanh) return Math<V>::tanh(a);
  else if constexpr (kOp == Op::kSigmoid) return one / (one + F::exp(-a));
  else if constexpr (kOp == Op::kErf) return F::erf(a);
  else if constexpr (kOp == Op::kRelu) return a <= zero ? zero : a;
  else if constexpr (kOp == Op::kAdd) return a + b;
  else if constexpr (kOp == Op::kSub) return a - b;
  else if constexpr (kOp == Op::kMul) return a * b;
  else if constexpr (kOp == Op::kDiv) return a / b;
  else if constexpr (kOp == Op::kPow) return F::pow(a, b);
  else if constexpr (kOp == Op::kMaximum || kOp == Op::kAtLeast) return b != b ? b : a < b ? b : a;
  else if constexpr (kOp == Op::kMinimum || kOp == Op::kAtMost) return b != b ? b : a > b ? b : a;
  else if constexpr (kOp == Op::kLess) return a < b ? one : zero;
  else if constexpr (kOp == Op::kLessEqual) return a <= b ? one : zero;
  else if constexpr (kOp == Op::kEqual) return a == b ? one : zero;
  else if constexpr (kOp == Op::kNotEqual) return a != b ? one : zero;
  else if constexpr (kOp == Op::kSigmoidSlope) return a * (one - b) * b;
  else if constexpr (kOp == Op::kTanhSlope) return a * (one - b * b);
  else if constexpr (kOp == Op::kWhere) return a != zero ? b : c;
  else if constexpr (kOp == Op::kMulAdd) return a * b + c;
  else return F::each_lane(a, b, RareMap<kOp>{});
  // clang-format on
}

// An index that a requirement has refused must still be safe to use.
template <class T>
TE_INLINE int64_t safe_index(T index, int64_t count) {
  return index >= 0 && index < T(count) ? lesser(int64_t(index), count - 1) : 0;
}

// Noise is a hash of the seed and its place, so backward can form it again and no thread owns it.
class Noise {
 public:
  TE_INLINE Noise(int64_t seed, std::uint32_t stream, std::uint32_t sequence, std::uint32_t t)
      : first_(mix(mix(mix(std::uint32_t(seed) ^ stream) + sequence) + t)),
        second_(mix(mix(mix(std::uint32_t(seed >> 32) + t) ^ sequence) + stream)) {}

  // Times kScale, this is uniform on [0, 1).
  template <class Unsigned>
  TE_INLINE Unsigned bits(Unsigned index) const {
    return mix(mix(index + first_) ^ second_) >> 8;
  }
  static constexpr float kScale = 1.f / (1 << 24);

 private:
  // The constants are those of MurmurHash3's last round.
  template <class Unsigned>
  static TE_INLINE Unsigned mix(Unsigned x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

  std::uint32_t first_, second_;
};

}  // namespace torch_ext::program
