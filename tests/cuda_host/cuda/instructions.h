// Stands in for csrc/cuda/instructions.h.
#pragma once

#include <cuda_runtime.h>

#include "core/precision.h"

#define TE_DEVICE inline

namespace cuda_host {

struct Fragments {
  torch_ext::Format operand;
  unsigned a[4], b[2];
  float sums[4];
};

// Called by every lane of a warp.
void multiply(Fragments& own);
// The same for a whole warp's.
void multiply_fragments(Fragments* const (&lanes)[32]);

}  // namespace cuda_host

namespace torch_ext::cuda {

std::uint16_t float16_bits(float x);
float float16_value(std::uint16_t bits);
inline void prefetch(const void*) {}
char* shared_bytes();

template <class U>
U* in_global_memory(U* address) {
  return address;
}

template <Format kOperand>
void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  cuda_host::Fragments own{
      kOperand, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}, {sums[0], sums[1], sums[2], sums[3]}};
  cuda_host::multiply(own);
  for (int i = 0; i < 4; ++i) sums[i] = own.sums[i];
}

// Plain accesses, so that the thread sanitizer demands a wait between a store and a load.
inline uint4 load_fresh(const void* address) { return *static_cast<const uint4*>(address); }
inline void store_fresh(unsigned* address, unsigned x) { *address = x; }
inline void store_fresh(std::uint16_t* address, std::uint16_t x) { *address = x; }

void release_increment(unsigned* counter);
unsigned acquire_load(const unsigned* counter);
constexpr int kPatience = 1 << 14;

}  // namespace torch_ext::cuda
