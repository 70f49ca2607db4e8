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
inline void fail_assertion(const char* message) { cuda_host::trip(message); }
char* shared_bytes();

template <class U>
U* in_global_memory(U* address) {
  return address;
}

// A copy spoils its destination at once, and arrives only when it is waited for.
void deliver_later(void* to, uint4 value, int size);
inline void copy_async(void* to, int size, const void* from, int bytes) {
  assert((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % size ==
         0);
  uint4 value{};
  std::memcpy(&value, from, bytes);
  std::memset(to, 0xff, size);
  deliver_later(to, value, size);
}
inline void copy_async(unsigned* to, const void* from, int bytes = 4) {
  copy_async(to, 4, from, bytes);
}
inline void copy_async(uint4* to, const uint4* from) { copy_async(to, 16, from, 16); }
void commit_copies();
void wait_for_copies(int pending);
template <int kPending>
void wait_for_copies() {
  wait_for_copies(kPending);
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
constexpr int kPatience = 1 << 14, kLeastWindowBytes = 0;

void cluster_sync();
void init_byte_barrier(std::uint64_t* barrier);
void expect_bytes(std::uint64_t* barrier, int bytes);
void wait_for_bytes(std::uint64_t* barrier, unsigned parity);
void* in_block(int block, void* address);
void count_bytes(void* barrier, int bytes);

inline void store_in_block(int block, uint4* address, uint4 x, std::uint64_t* barrier) {
  *static_cast<uint4*>(in_block(block, address)) = x;
  count_bytes(in_block(block, barrier), sizeof x);
}

}  // namespace torch_ext::cuda
