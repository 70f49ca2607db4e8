// The SIMD vector of this build, on GCC and Clang vector extensions.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>  // a small part of the above, which is slow to parse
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
constexpr int kLine = 64 / sizeof(T);  // a cache line

template <class T>
TE_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from);
}

template <class T>
TE_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = value;
}

// Makes the compiler form x here, in a register, and forget how it did.
template <class V>
TE_INLINE void pin([[maybe_unused]] V& x) {
#if defined(__SSE2__)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#endif
}

// The same for an integer or an address, so that what is derived from it is not formed long before.
template <class Scalar>
TE_INLINE Scalar opaque(Scalar x) {
  asm volatile("" : "+r"(x));
  return x;
}

template <class T>
TE_INLINE Bits<T> first_lanes(int count) {
  Bits<T> index;
  TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) index[lane] = lane;
  return index < count;
}

// Lanes [begin, end) of a vector in memory. The others are never touched, and load as zero.
template <class T>
struct LaneRange {
  int begin, end;

  bool whole() const { return end - begin == kLanes<T>; }

#if defined(__AVX512F__)
  TE_INLINE Vec<T> load(const T* from) const { return (Vec<T>)_mm512_maskz_loadu_ps(mask(), from); }
  TE_INLINE void store(T* to, Vec<T> x) const { _mm512_mask_storeu_ps(to, mask(), (__m512)x); }
  TE_INLINE __mmask16 mask() const {
    return (1u << end * (sizeof(T) / 4)) - (1u << begin * (sizeof(T) / 4));
  }
#elif defined(__AVX2__)
  TE_INLINE Vec<T> load(const T* from) const {
    return (Vec<T>)_mm256_maskload_ps((const float*)from, mask());
  }
  TE_INLINE void store(T* to, Vec<T> x) const {
    _mm256_maskstore_ps((float*)to, mask(), (__m256)x);
  }
  TE_INLINE __m256i mask() const { return (__m256i)(first_lanes<T>(end) ^ first_lanes<T>(begin)); }
#else
  TE_INLINE Vec<T> load(const T* from) const { return load_lanes(from, begin, end); }
  TE_INLINE void store(T* to, Vec<T> x) const { store_lanes(to, x, begin, end); }

  // Inlined, these branches would take most of the time to compile.
  __attribute__((noinline)) static Vec<T> load_lanes(const T* from, int begin, int end) {
    if (end - begin == kLanes<T>) return cpu::load(from);
    Vec<T> x{};
    TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (begin <= lane && lane < end) x[lane] = from[lane];
    }
    return x;
  }
  __attribute__((noinline)) static void store_lanes(T* to, Vec<T> x, int begin, int end) {
    if (end - begin == kLanes<T>) return cpu::store(to, x);
    TE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (begin <= lane && lane < end) to[lane] = x[lane];
    }
  }
#endif
};

template <class T, class Pick, int... kLane>
TE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{Pick::lane(kLane)...});
#endif
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class T, class Pick>
TE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return shuffle<T, Pick>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

template <int kCount, int kHalf>
struct Interleaved {
  static constexpr int lane(int i) { return kHalf * kCount / 2 + i / 2 + i % 2 * kCount; }
};

// a0 b0 a1 b1 ... from the lower (0) or upper (1) halves.
template <class T, int kHalf>
TE_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b) {
  return shuffle<T, Interleaved<kLanes<T>, kHalf>>(a, b);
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

constexpr auto kPlus = [](auto a, auto b) { return a + b; };

// Lane i of the result combines the lanes of square[i].
template <class T, class Combine>
TE_INLINE Vec<T> fold_each(Vec<T> (&square)[kLanes<T>], const Combine& combine) {
  TE_UNROLL for (int half = kLanes<T> / 2; half > 0; half /= 2) {
    TE_UNROLL for (int i = 0; i < half; ++i) {
      square[i] = combine(interleave<T, 0>(square[i], square[i + half]),
                          interleave<T, 1>(square[i], square[i + half]));
    }
  }
  return square[0];
}

// Every lane of the result combines all of them.
template <class T, class Combine>
TE_INLINE Vec<T> fold_lanes(Vec<T> value, const Combine& combine) {
  TE_UNROLL for (int round = 1; round < kLanes<T>; round *= 2) {
    value = combine(interleave<T, 0>(value, value), interleave<T, 1>(value, value));
  }
  return value;
}

template <class T>
TE_INLINE T sum_lanes(Vec<T> value) {
  return fold_lanes<T>(value, kPlus)[0];
}

// One vector's worth of a row: all its lanes, or the first `count`.
template <class T, bool kWhole>
struct At {
  int64_t index;
  int count = kLanes<T>;

  TE_INLINE Vec<T> load(const T* row) const {
    return kWhole ? cpu::load(row + index) : LaneRange<T>{0, count}.load(row + index);
  }
  TE_INLINE void store(T* row, Vec<T> value) const {
    kWhole ? cpu::store(row + index, value) : LaneRange<T>{0, count}.store(row + index, value);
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
