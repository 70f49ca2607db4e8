// Arrays whose type is known only at run time. The branches are uniform, and spare the build a
// kernel for each type.
#pragma once

#include "cuda/instructions.h"

namespace torch_ext::cuda {

// To the nearest, and to even on a tie.
TE_DEVICE std::uint16_t half_bits(float x, Format format) {
  if (format == Format::kFloat16) return float16_bits(x);
#if __CUDA_ARCH__ >= 800
  return bfloat16_bits(x);
#else
  const unsigned bits = __float_as_uint(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return x != x ? 0x7fff : rounded;
#endif
}

// A half type's value is in the low bits.
TE_DEVICE float widen(unsigned bits, Format format) {
  if (format == Format::kFloat16) return float16_value(bits);
  return __uint_as_float(format == Format::kBFloat16 ? bits << 16 : bits);
}

template <class T>
TE_DEVICE T load_as(const void* data, int64_t index, Format format) {
  if constexpr (sizeof(T) == 8) {
    return static_cast<const T*>(data)[index];
  } else {
    if (is_half(format)) return widen(static_cast<const std::uint16_t*>(data)[index], format);
    return static_cast<const float*>(data)[index];
  }
}

template <class T>
TE_DEVICE void store_as(void* data, int64_t index, Format format, T value) {
  if (sizeof(T) == 4 && is_half(format)) {
    static_cast<std::uint16_t*>(data)[index] = half_bits(value, format);
  } else {
    static_cast<T*>(data)[index] = value;
  }
}

}  // namespace torch_ext::cuda
