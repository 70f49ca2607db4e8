// The ways to multiply one word of A with a vector of words of B and add to the sums.
//
// A dot that lacks the instruction for its format makes two passes over each word of B, and takes
// two wider words of A for it. prepare() writes a row of A in the form that the dot takes.
//
// Instructions beyond the build's own run only where processor.h has found them. The compiler may
// use them in functions marked TE_EXTENDED and nowhere else. Arm's are in assembly, because Clang
// before 16 hides their intrinsics.
#pragma once

#include "core/packed.h"
#include "cpu/narrow.h"

#if defined(__AVX512F__)
#define TE_EXTENDED __attribute__((target("avx512vnni,avx512bf16")))
#else
#define TE_EXTENDED
#endif

namespace torch_ext::cpu {

template <class T>
struct PlainDot {
  using Scalar = T;
  using Word = T;
  using Sum = Vec<T>;
  static constexpr Format kFormat = kFormatOf<T>;
  static constexpr bool kExtended = false;
  static constexpr int kPasses = 1;
  static constexpr int kSpareRegisters = 0;
  static constexpr int kMostRows = 6;
  static constexpr int kSlab = 512;  // the most words of B in one sum

  static TE_INLINE Vec<T> unpack(Vec<T> b, int, bool) { return b; }
  static TE_INLINE void add(Vec<T>& sum, Vec<T> a, Vec<T> b) { sum += a * b; }
};

struct Bfloat16Dot : PlainDot<float> {
  using Word = std::uint32_t;
  static constexpr Format kFormat = Format::kBFloat16;
  static constexpr bool kExtended = true;

  static TE_INLINE void prepare(float* to, const float* row, int64_t count, float) {
    for (int64_t k = 0; k < count; k += 2 * kLanes<float>) {
      store(to + k / 2, bfloat16_words(row, k, count));
    }
  }

  static TE_EXTENDED void add([[maybe_unused]] Floats& sum, [[maybe_unused]] Words a,
                              [[maybe_unused]] Floats b) {
#if defined(__AVX512F__)
    sum = _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(__aarch64__)
    asm(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#endif
  }
};

struct WidenedBfloat16Dot : PlainDot<float> {
  static constexpr Format kFormat = Format::kBFloat16;
  // Without FMA, a product needs a register too.
  static constexpr int kPasses = 2, kSpareRegisters = kVectorBytes > 16 ? 1 : 2, kSlab = 256;

  static TE_INLINE void prepare(float* to, const float* row, int64_t count, float) {
    each_vector<float>({0, count}, [&](auto at) TE_LAMBDA {
      store(to + at.index, (Floats)round_to_bfloat16(at.load(row)));
    });
  }

  static TE_INLINE Floats unpack(Floats b, int pass, [[maybe_unused]] bool is_crowded) {
#if defined(__AVX2__)
    static constexpr Words kMask = Words{} + kUpperHalf;
    if (pass && is_crowded) {  // the mask stays in memory
      asm("vandps %1, %0, %0" : "+v"(b) : "m"(kMask));
      return b;
    }
#endif
    return (Floats)(pass ? (Words)b & kUpperHalf : (Words)b << 16);
  }

#if defined(__AVX2__)
  // In assembly, or GCC spills some sums.
  static TE_INLINE void add(Floats& sum, Floats a, Floats b) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
#endif
};

// The int8 dots' sums are integers: kGain * the sum of (a + kOffset) * b.
template <int kByteOffset>
struct Bytes : PlainDot<float> {
  using Word = std::uint32_t;
  using Sum = Words;
  static constexpr Format kFormat = Format::kInt8;
  static constexpr int kGain = 1, kOffset = kByteOffset;

  static TE_INLINE void prepare(float* to, const float* row, int64_t count, float factor) {
    each_vector<float>({0, count}, [&](auto at) TE_LAMBDA {
      store_rounded<std::uint8_t, kOffset>(to + at.index / 4, at.load(row) * factor);
    });
  }
};

using SignedBytes = Bytes<0>;

#if defined(__AVX2__)
// VNNI multiplies unsigned bytes by signed ones.
struct Int8Dot : Bytes<128> {
  static constexpr bool kExtended = true;

  static TE_EXTENDED void add(Words& sum, Words a, Floats b) {
#if defined(__AVX512F__)
    sum = (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    pin(sum);  // or GCC copies sums between registers
#endif
  }
};
#else
struct Int8Dot : SignedBytes {
  static TE_INLINE void add([[maybe_unused]] Words& sum, [[maybe_unused]] Words a,
                            [[maybe_unused]] Floats b) {
#if defined(__aarch64__)
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#endif
  }
};
#endif

// Multiplies pairs of 16-bit values, which cannot saturate as x86's product of bytes does. B's
// bytes are only moved to the upper half of each, which saves a shift but scales the sums.
struct WidenedInt8Dot : SignedBytes {
  static constexpr int kPasses = 2, kSpareRegisters = 2, kGain = 256, kSlab = 128;
  static_assert(int64_t(kGain) * 127 * 128 * 4 * kSlab < int64_t(1) << 31);

  struct EvenThenOdd {
    static constexpr int lane(int i) { return (i & ~3) + (i & 1) * 2 + (i & 2) / 2; }
  };

  static TE_INLINE void prepare(float* to, const float* row, int64_t count, float factor) {
    each_vector<float>({0, count}, [&](auto at) TE_LAMBDA {
      const Floats x = at.load(row) * factor;
      store_rounded<std::uint16_t>(to + at.index / 2, shuffle<float, EvenThenOdd>(x, x));
    });
  }

  static TE_INLINE Floats unpack(Floats b, int pass, bool) {
    const auto halves = (Vec<std::uint16_t>)b;
    return (Floats)(pass ? halves & 0xff00 : halves << 8);
  }

  static TE_INLINE void add(Words& sum, Words a, Floats b) {
#if defined(__AVX2__)
    Words product;  // in assembly, or GCC copies each sum to another register and spills one
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(product) : "v"(a), "v"(b));
#elif defined(__SSE2__)
    sum += (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    const auto upper = [](Words x) TE_LAMBDA { return (Words)((Bits<float>)x >> 16); };
    sum += upper(a) * upper((Words)b) + upper(a << 16) * upper((Words)b << 16);
#endif
    pin(sum);  // or GCC regroups the passes' sums, and runs out of registers
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// Multiplies |a| by b with a's sign, whose pairs of products cannot saturate either. That spares
// the widening of B, which matters only while few rows share it. It sums as WidenedInt8Dot does.
struct SignMovingInt8Dot : SignedBytes {
  static constexpr int kSpareRegisters = 3, kMostRows = 3, kSlab = WidenedInt8Dot::kSlab;

  static TE_INLINE void add(Words& sum, Words a, Floats b) {
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a), _mm256_sign_epi8((__m256i)b, (__m256i)a));
    WidenedInt8Dot::add(sum, (Words)pairs, (Floats)_mm256_set1_epi16(1));
  }
};
#endif

}  // namespace torch_ext::cpu
