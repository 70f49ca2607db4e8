// The functions of program/arithmetic.h on vectors. Those for float are within a few units in the
// last place; the polynomials are minimax fits. double goes lane by lane through the C library.
#pragma once

#include "cpu/simd_math.h"
#include "program/arithmetic.h"

namespace torch_ext::cpu {

template <class T>
struct VectorElementary {
  using V = Vec<T>;
  static constexpr bool kFloat = sizeof(T) == 4;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  template <class Function>
  static TE_RARE V each_lane(V x, V y, const Function& function) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = function(x[lane], y[lane]);
    return x;
  }

  static TE_INLINE V abs(V x) { return (V)((Bits<T>)x & ~sign_bits()); }

  static TE_INLINE V round(V x) {
    constexpr T kWhole = 1 / std::numeric_limits<T>::epsilon();  // from here on, all numbers are
    return abs(x) < kWhole ? with_sign(abs(x) + kWhole - kWhole, x) : x;
  }

  static TE_INLINE V floor(V x) { return round(x) > x ? round(x) - T(1) : round(x); }
  static TE_INLINE V trunc(V x) { return with_sign(floor(abs(x)), x); }

  static TE_INLINE V sqrt(V x) {
#if defined(__AVX512F__)
    if constexpr (kFloat) return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
    if constexpr (kFloat) return _mm256_sqrt_ps(x);
#endif
    TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
  }

  static TE_INLINE V exp(V x) {
    if constexpr (kFloat) {
      const auto [n, rest] = split_exp(x);
      return times_two_to(rest + 1.f, n);
    } else {
      return each_lane(x, x, [](T a, T) { return std::exp(a); });
    }
  }

  static TE_INLINE V expm1(V x) {
    if constexpr (kFloat) {
      const auto [n, rest] = split_exp(x);
      return n == 0.f ? rest : times_two_to(rest + 1.f, n) - 1.f;
    } else {
      return each_lane(x, x, [](T a, T) { return std::expm1(a); });
    }
  }

  static TE_INLINE V log(V x) {
    if constexpr (kFloat) {
      // x = 2^n (1 + f), with f in [-1/3, 1/3).
      const Bits<T> n = (Bits<T>)((Words)x - 0x3f2aaaab) >> 23;
      const V f = (V)((Words)x - ((Words)n << 23)) - 1.f, square = f * f;
      const V rest = polynomial(f, 0.333332274f, -0.249997062f, 0.200099027f, -0.166846268f,
                                0.140125273f, -0.121276397f, 0.139571394f, -0.131329625f);
      const V y = __builtin_convertvector(n, V) * 0.693147181f + ((rest * f - 0.5f) * square + f);
      const V special = x == 0.f ? splat<V>(-kInfinity) : x < 0.f ? splat<V>(NAN) : x;
      return x > 0.f ? x < kInfinity ? y : special : special;
    } else {
      return each_lane(x, x, [](T a, T) { return std::log(a); });
    }
  }

  static TE_INLINE V log1p(V x) {
    if constexpr (kFloat) {
      const V sum = x + 1.f, lost = (x - (sum - 1.f)) / sum;
      return log(sum) + (lost == lost ? lost : V{});
    } else {
      return each_lane(x, x, [](T a, T) { return std::log1p(a); });
    }
  }

  static TE_INLINE V sin(V x) {
    if constexpr (kFloat) {
      if (all(abs(x) < kLargestAngle)) return sine(x, 0);
    }
    return each_lane(x, x, [](T a, T) { return std::sin(a); });
  }

  static TE_INLINE V cos(V x) {
    if constexpr (kFloat) {
      if (all(abs(x) < kLargestAngle)) return sine(x, 0.5f);
    }
    return each_lane(x, x, [](T a, T) { return std::cos(a); });
  }

  static TE_INLINE V erf(V x) {
    if constexpr (kFloat) {
      const V small =
          x * polynomial(x * x, 1.12837917f, -0.376126271f, 0.112836002f, -0.0268544446f,
                         0.00518953534f, -0.000802084128f, 7.88911953e-05f);
      const V beyond = (abs(x) > 4.f ? splat<V>(4.f) : abs(x)) - 1.f;
      const V tail =
          exp(polynomial(beyond, -1.84960556f, -2.63896284f, -0.843167139f, -0.0413041217f,
                         0.00956705444f, -0.00160284626f, 0.000133162131f));
      return abs(x) >= 1.f ? with_sign(1.f - tail, x) : small;
    } else {
      return each_lane(x, x, [](T a, T) { return std::erf(a); });
    }
  }

  static TE_INLINE V pow(V x, V y) {
    const auto exact = [&] { return each_lane(x, y, [](T a, T b) { return std::pow(a, b); }); };
    if constexpr (kFloat) {
      // The exponential magnifies its argument's rounding, so that must be small.
      const V exponent = y * log(x), quick = exp(exponent);
      const Bits<T> is_small = abs(exponent) < 8.f;
      return all(is_small) ? quick : is_small ? quick : exact();
    } else {
      return exact();
    }
  }

 private:
  using Words = Vec<std::uint32_t>;
  static constexpr float kLargestAngle = 400;

  static TE_INLINE Bits<T> sign_bits() { return (Bits<T>)splat<V>(T(-0.0)); }
  static TE_INLINE V with_sign(V positive, V x) {
    return (V)((Bits<T>)positive | ((Bits<T>)x & sign_bits()));
  }

  static TE_INLINE bool all(Bits<T> truths) {
    return sum_lanes<T>(truths ? V{} : splat<V>(T(1))) == 0;
  }

  template <class... Higher>
  static TE_INLINE V polynomial(V x, T lowest, Higher... higher) {
    if constexpr (sizeof...(Higher) == 0) {
      return splat<V>(lowest);
    } else {
      return polynomial(x, higher...) * x + lowest;
    }
  }

  struct Parts {
    V n, rest;  // e^x = 2^n (1 + rest)
  };

  static TE_INLINE Parts split_exp(V x) {
    constexpr float kRounder = 3 << 22;
#if defined(__AVX512F__)
    x = _mm512_min_ps(splat<V>(100.f), _mm512_max_ps(splat<V>(-110.f), x));
#else
    x = clamp(x, -110.f, 100.f).value;
#endif
    const V n = x * 1.44269504f + kRounder - kRounder;
    const V r = x - n * 0.693359375f + n * 2.12194440e-4f, square = r * r;
    const V high = polynomial(r, 0.0416662069f, 0.00836709735f, 0.00139531943f);
    return {n, (high * square + polynomial(r, 0.500000007f, 0.166665399f)) * square + r};
  }

  static TE_INLINE V times_two_to(V x, V n) {
#if defined(__AVX512F__)
    return _mm512_scalef_ps(x, n);
#else
    // In two halves, since 2^n itself may be out of range.
    const Bits<T> whole = __builtin_convertvector(n, Bits<T>), half = whole >> 1;
    return x * (V)((Words)(half + 127) << 23) * (V)((Words)(whole - half + 127) << 23);
#endif
  }

  // Of x + turns * pi.
  static TE_INLINE V sine(V x, float turns) {
    const V whole = round(x * 0.318309886f + turns), n = whole - turns;
    const V r = x - n * 3.140625f - n * 9.67502594e-4f - n * 1.50995799e-7f, square = r * r;
    const V y = polynomial(square, -0.166666666f, 0.00833333127f, -0.000198408848f, 2.75260679e-06f,
                           -2.3898502e-08f) *
                    square * r +
                r;
    return (V)((Words)y ^ (Words) __builtin_convertvector(whole, Bits<T>) << 31);
  }
};

}  // namespace torch_ext::cpu

namespace torch_ext::program {

template <>
struct Elementary<cpu::Vec<float>> : cpu::VectorElementary<float> {};
template <>
struct Elementary<cpu::Vec<double>> : cpu::VectorElementary<double> {};

}  // namespace torch_ext::program
