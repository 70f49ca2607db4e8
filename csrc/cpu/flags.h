// Masks, which hold a byte per unit.
#pragma once

#include "cpu/simd.h"

namespace torch_ext::cpu {

template <class Narrow, int kCount>
struct NarrowVector {
  typedef Narrow type __attribute__((vector_size(kCount * sizeof(Narrow))));
};

// One where `bit` of the byte is set, and zero elsewhere.
template <class T, bool kWhole>
TE_INLINE Vec<T> load_flags(At<T, kWhole> at, const void* row, int bit) {
  using Shorts = typename NarrowVector<std::uint16_t, kLanes<T>>::type;
  typename NarrowVector<std::uint8_t, kLanes<T>>::type bytes{};
  std::memcpy(&bytes, static_cast<const char*>(row) + at.index, kWhole ? kLanes<T> : at.count);
  // In two steps, since GCC widens by more than double one lane at a time.
  const auto wide = __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Bits<T>);
  return (wide & (1 << bit)) != 0 ? Vec<T>{} + T(1) : Vec<T>{};
}

// to (+)= from * scale where `keeps` is set, and from * 0 elsewhere.
template <class T>
void drop(T* to, const T* from, const bool* keeps, T scale, Range units, bool accumulate = false) {
  each_vector<T>(units, [&](auto at) TE_LAMBDA {
    const Vec<T> value = at.load(from) * (load_flags(at, keeps, 0) * scale);
    at.store(to, accumulate ? at.load(to) + value : value);
  });
}

}  // namespace torch_ext::cpu
