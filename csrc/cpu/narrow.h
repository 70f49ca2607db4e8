// From floats to the narrow types that products take.
#pragma once

#include <iterator>

#include "cpu/halves.h"

namespace torch_ext::cpu {

using Floats = Vec<float>;
using Words = Vec<std::uint32_t>;

constexpr std::uint32_t kUpperHalf = 0xffff0000, kMagnitude = 0x7fffffff;

// To the nearest bfloat16, ties to even, as a float. A NaN must not carry into its sign.
TE_INLINE Words round_to_bfloat16(Floats x) {
  const Words bits = (Words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (x == x ? rounded : bits | 0x400000) & kUpperHalf;
}

// The two functions that make pairs serve only the processors that multiply them.
#if defined(__AVX512F__)
// Words of consecutive values: those of `first`, then those of `second`.
TE_INLINE Floats adjacent_pairs(Floats first, Floats second) {
  Floats words;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first), "v"(second));
  return words;
}

// Word i holds low[i] and high[i].
TE_INLINE Floats pairs(Floats low, Floats high) {
  return adjacent_pairs(interleave<float, 0>(low, high), interleave<float, 1>(low, high));
}
#else
TE_INLINE Floats pairs(Floats low, Floats high) {
  return (Floats)(round_to_bfloat16(low) >> 16 | round_to_bfloat16(high));
}

template <int kFirst>
struct EveryOther {
  static constexpr int lane(int i) { return 2 * i + kFirst; }
};

TE_INLINE Floats adjacent_pairs(Floats first, Floats second) {
  return pairs(shuffle<float, EveryOther<0> >(first, second),
               shuffle<float, EveryOther<1> >(first, second));
}
#endif

// The words that hold row[first, first + 2 * lanes), with zeros from `end` on.
template <class Stored>
TE_INLINE Floats bfloat16_words(const Stored* row, int64_t first, int64_t end) {
  constexpr int kCount = kLanes<float>;
  const int64_t left = end - first;
  row += first;
  if (left <= kCount) return adjacent_pairs(load_first(row, left), Floats{});
  return adjacent_pairs(load_first(row, kCount),
                        load_first(row + kCount, lesser(kCount, left - kCount)));
}

// The value of one step of each row's int8 form, which is not finite if any of the row is not.
// `scales` has room for whole vectors. The rows are first multiplied by any `column_scales`.
inline void int8_scales(int rows, const float* const* row, int64_t offset, int64_t depth,
                        const float* column_scales, float* scales) {
  constexpr std::int32_t kLeast = 0x0d000000;  // 2^-101, whose scale still has an inverse
  using Signed = Bits<float>;                  // magnitudes order as their bits do, NaN last
  const auto larger = [](Signed a, Signed b) TE_LAMBDA { return a > b ? a : b; };
  // The greatest magnitudes, lane by lane, of the rows from `first` on. The last row fills them up.
  const auto most_by_lane = [&](int first, auto& most) TE_LAMBDA {
    const float* own[sizeof most / sizeof most[0]];
    TE_UNROLL for (size_t i = 0; i < std::size(own); ++i) {
      own[i] = row[lesser(first + i, rows - 1)] + offset;
      most[i] = Signed{} + kLeast;
    }
    each_vector<float>({0, depth}, [&](auto at) TE_LAMBDA {
      const auto take = [&](const auto& scaled) TE_LAMBDA {
        TE_UNROLL for (size_t i = 0; i < std::size(own); ++i) {
          most[i] = larger(most[i], (Signed)((Words)scaled(at.load(own[i])) & kMagnitude));
        }
      };
      if (!column_scales) return take([](Floats x) TE_LAMBDA { return x; });
      take([factor = at.load(column_scales)](Floats x) TE_LAMBDA { return x * factor; });
    });
  };
  int first = 0;
  for (; rows - first > kLanes<float> / 4; first += kLanes<float>) {
    Signed square[kLanes<float>];
    most_by_lane(first, square);
    store(scales + first, (Floats)fold_each<std::int32_t>(square, larger) * (1.f / 127));
  }
  for (; first < rows; ++first) {
    Signed most[1];
    most_by_lane(first, most);
    scales[first] = ((Floats)fold_lanes<std::int32_t>(most[0], larger))[0] * (1.f / 127);
  }
}

// Stores the lowest bytes of round(x) + kOffset, as many as a Narrow has.
template <class Narrow, int kOffset = 0>
TE_INLINE void store_rounded(void* to, Floats x) {
  typedef Narrow Narrows __attribute__((vector_size(kLanes<float> * sizeof(Narrow))));
  constexpr float kRounder = (3 << 22) + kOffset;  // leaves the integer in the lowest bits
  const Words words = (Words)(x + kRounder);
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 1) {  // GCC would take the lanes one at a time
    return _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)words));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Narrow) == 1) {
    const __m256i halves = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
    const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    return _mm_storel_epi64(static_cast<__m128i*>(to), _mm_unpacklo_epi32(low, high));
  }
#endif
  const Narrows values = __builtin_convertvector(words, Narrows);
  std::memcpy(to, &values, sizeof values);
}

}  // namespace torch_ext::cpu
