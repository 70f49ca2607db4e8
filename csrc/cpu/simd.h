// The SIMD vector of this build, on GCC and Clang vector extensions.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "core/common.h"

#define TE_UNROLL _Pragma("GCC unroll 32")

namespace torch_ext::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(alignof(T))));
};

template <class T>
using Vec = typename VectorOf<T>::type;

// The integer vector with T's lane width, which is also what comparisons give.
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 4, std::int32_t, int64_t>>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
TE_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T>
TE_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

template <class T>
TE_INLINE Bits<T> first_lanes(int count) {
  Bits<T> index;
  TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) index[lane] = lane;
  return index < count;
}

// Reads `count` values and no further; the other lanes are zero.
template <class T>
TE_INLINE Vec<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  return (Vec<T>)_mm512_maskz_loadu_ps((1u << count * (sizeof(T) / 4)) - 1, from);
#elif defined(__AVX2__)
  return (Vec<T>)_mm256_maskload_ps((const float*)from, (__m256i)first_lanes<T>(count));
#else
  Vec<T> value{};
  TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
#endif
}

template <class T>
TE_INLINE void store(T* to, Vec<T> value, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * (sizeof(T) / 4)) - 1, (__m512)value);
#elif defined(__AVX2__)
  _mm256_maskstore_ps((float*)to, (__m256i)first_lanes<T>(count), (__m256)value);
#else
  TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

template <class T, int kFirst, int... kLane>
TE_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes<T>)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{(kFirst + kLane / 2 + kLane % 2 * kLanes<T>)...});
#endif
}

// a0 b0 a1 b1 ... from the lower (0) or upper (1) halves.
template <class T, int kHalf>
TE_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b) {
  return interleave<T, kHalf * kLanes<T> / 2>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T>
TE_INLINE void transpose(Vec<T> (&square)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  TE_UNROLL for (int round = 1; round < kLanes<T>; round *= 2) {
    Vec<T> mixed[kLanes<T>];
    TE_UNROLL for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<T, 0>(square[i], square[i + kHalf]);
      mixed[2 * i + 1] = interleave<T, 1>(square[i], square[i + kHalf]);
    }
    TE_UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = mixed[i];
  }
}

// Lane i of the result is the sum of square[i].
template <class T>
TE_INLINE Vec<T> sum_each(Vec<T> (&square)[kLanes<T>]) {
  TE_UNROLL for (int half = kLanes<T> / 2; half > 0; half /= 2) {
    TE_UNROLL for (int i = 0; i < half; ++i) {
      square[i] = interleave<T, 0>(square[i], square[i + half]) +
                  interleave<T, 1>(square[i], square[i + half]);
    }
  }
  return square[0];
}

template <class T>
TE_INLINE T sum_lanes(Vec<T> value) {
  TE_UNROLL for (int round = 1; round < kLanes<T>; round *= 2) {
    value = interleave<T, 0>(value, value) + interleave<T, 1>(value, value);
  }
  return value[0];
}

// One vector's worth of a row: all its lanes, or the first `count`.
template <class T, bool kWhole>
struct At {
  int64_t index;
  int count = kLanes<T>;

  TE_INLINE Vec<T> load(const T* row) const {
    return kWhole ? cpu::load(row + index) : cpu::load(row + index, count);
  }
  TE_INLINE void store(T* row, Vec<T> value) const {
    kWhole ? cpu::store(row + index, value) : cpu::store(row + index, value, count);
  }
  TE_INLINE Vec<T> masked(Vec<T> value) const {
    return kWhole ? value : first_lanes<T>(count) ? value : Vec<T>{};
  }
};

template <class T, class Body>
TE_INLINE void each_vector(Range range, const Body& body) {
  int64_t index = range.begin;
  for (; index + kLanes<T> <= range.end; index += kLanes<T>) body(At<T, true>{index});
  if (index < range.end) body(At<T, false>{index, int(range.end - index)});
}

// A null source stands for zeros.
template <class T>
TE_INLINE void copy_or_zero(T* to, const T* from, Range range) {
  each_vector<T>(range, [&](auto at) TE_LAMBDA { at.store(to, from ? at.load(from) : Vec<T>{}); });
}

template <class T>
TE_INLINE void zero(T* to, Range range) {
  copy_or_zero<T>(to, nullptr, range);
}

}  // namespace torch_ext::cpu
