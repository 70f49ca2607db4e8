// Reading a matrix in the type that the caller stores it in, which may be a half type.
#pragma once

#include "core/precision.h"
#include "cpu/simd.h"

namespace torch_ext::cpu {

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

// The first `count` values as T, and zeros after them.
template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>>
TE_INLINE Vec<T> load_first(const T* from, int count) {
  return count == kLanes<T> ? load(from) : LaneRange<T>{0, count}.load(from);
}

typedef std::uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

TE_INLINE Halves load_halves(const void* from, int count) {
  Halves halves{};
  if (count == kLanes<float>) {
    std::memcpy(&halves, from, sizeof halves);
    return halves;
  }
#if defined(__AVX512F__)
  return (Halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#else
  std::memcpy(&halves, from, count * sizeof(halves[0]));
  return halves;
#endif
}

// GCC would convert half a vector at a time.
TE_INLINE Vec<std::uint32_t> zero_extended(Halves halves) {
#if defined(__AVX512F__)
  return (Vec<std::uint32_t>)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
  return (Vec<std::uint32_t>)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Vec<std::uint32_t>);
#endif
}

TE_INLINE Vec<float> load_first(const Bfloat16* from, int count) {
  return (Vec<float>)(zero_extended(load_halves(from, count)) << 16);
}

TE_INLINE Vec<float> load_first(const Float16* from, int count) {
  const Halves halves = load_halves(from, count);
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  using Words = Vec<std::uint32_t>;
  constexpr std::uint32_t kLeastNormal = 0x400, kInfinity = 0x7c00, kBiasGap = (127 - 15) << 23;
  const Words bits = zero_extended(halves), size = bits & 0x7fff;
  const Words moved = (size << 13) + kBiasGap;
  // From the integer, since arithmetic on a subnormal float would be flushed.
  const Vec<float> small = __builtin_convertvector((Bits<float>)size, Vec<float>) * 0x1p-24f;
  const Words wide = size < kLeastNormal ? (Words)small
                     : size < kInfinity  ? moved
                                         : moved + kBiasGap;
  return (Vec<float>)(wide | (bits ^ size) << 16);
#endif
}

// Calls body(`data` as a pointer to its type), which is T unless `stored` is a half type.
template <class T, class Body>
TE_INLINE void with_type(Format stored, const void* data, const Body& body) {
  if constexpr (sizeof(T) == 4) {
    if (stored == Format::kBFloat16) return body(static_cast<const Bfloat16*>(data));
    if (stored == Format::kFloat16) return body(static_cast<const Float16*>(data));
  }
  body(static_cast<const T*>(data));
}

}  // namespace torch_ext::cpu
