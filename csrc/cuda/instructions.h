// The instructions that C++ has no words for. tests/cuda_host has a model of each.
#pragma once

#include <cuda_runtime.h>

#include "core/precision.h"

#define TE_DEVICE __device__ __forceinline__

namespace torch_ext::cuda {

TE_DEVICE std::uint16_t float16_bits(float x) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

TE_DEVICE float float16_value(std::uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// A step's row is wanted a step later, and the walk has nothing else to hide that latency behind.
TE_DEVICE void prefetch(const void* address) { asm volatile("prefetch.L1 [%0];" : : "l"(address)); }

}  // namespace torch_ext::cuda
