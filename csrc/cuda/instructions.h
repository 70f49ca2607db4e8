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

// A step's row is wanted a step later, and the loop has nothing else to hide that latency behind.
TE_DEVICE void prefetch(const void* address) { asm volatile("prefetch.L1 [%0];" : : "l"(address)); }

// For a pointer whose origin the compiler cannot see, which makes accesses cheaper.
template <class U>
TE_DEVICE U* in_global_memory(U* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

TE_DEVICE char* shared_bytes() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// The rest needs sm_80.

// sums += a b for a warp, with a as 16 rows and b as 8 columns, both 8 words deep. Lane 4g + q has
// words q and q + 4 of rows g and g + 8 and of column g, and the sums of those rows in columns 2q
// and 2q + 1. A TF32 operand's last 13 bits are ignored.
template <Format kOperand>
TE_DEVICE void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#define TE_MMA(shape)                                                                    \
  asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kOperand == Format::kBFloat16) {
    TE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (kOperand == Format::kFloat16) {
    TE_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    TE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#undef TE_MMA
}

// Global memory that blocks share while they run. These pass by the processor's own cache.
TE_DEVICE uint4 load_fresh(const void* address) {
  uint4 x;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(address)
               : "memory");
  return x;
}

TE_DEVICE void store_fresh(unsigned* address, unsigned x) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" : : "l"(address), "r"(x) : "memory");
}

TE_DEVICE void store_fresh(std::uint16_t* address, std::uint16_t x) {
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" : : "l"(address), "h"(x) : "memory");
}

// A reader that sees an increment also sees what came before it.
TE_DEVICE void release_increment(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}

TE_DEVICE unsigned acquire_load(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// How often one wait may look at a counter: some seconds' worth.
constexpr int kPatience = 1 << 24;

}  // namespace torch_ext::cuda
