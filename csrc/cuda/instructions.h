// The instructions that C++ has no words for. tests/cuda_host has a model of each.
#pragma once

#include <assert.h>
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

// For a pointer whose origin the compiler cannot see, which makes accesses cheaper. Nor does it
// then redo the pointer's sum for each offset.
template <class U>
TE_DEVICE U* in_global_memory(U* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// A failed `assert`, whose message need not be its condition.
TE_DEVICE void fail_assertion(const char* message) {
#ifdef __CUDA_ARCH__
  __assert_fail(message, __FILE__, __LINE__, __func__);
#endif
}

TE_DEVICE char* shared_bytes() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// The rest needs sm_80.

TE_DEVICE std::uint16_t bfloat16_bits(float x) {
  std::uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

TE_DEVICE unsigned shared_address(const void* address) { return __cvta_generic_to_shared(address); }

// From global to shared memory, in the background. Bytes past the first `bytes` are not read.
TE_DEVICE void copy_async(unsigned* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

TE_DEVICE void copy_async(unsigned* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

TE_DEVICE void copy_async(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Closes a batch of this thread's copies.
TE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all batches but the latest kPending.
template <int kPending>
TE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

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

// Limits that the host's model sets lower, so that tests reach them.

// How often one wait may look at a counter: some seconds' worth.
constexpr int kPatience = 1 << 24;

// Of the input's sums that long inference holds at once.
constexpr int kLeastWindowBytes = 64 << 20;

// The rest is for clusters, which only sm_90 and later launch.
#if __CUDA_ARCH__ >= 900
#define TE_CLUSTER_ASM(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define TE_CLUSTER_ASM(...)
#endif

TE_DEVICE void cluster_sync() {
  TE_CLUSTER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" : :);
}

// A barrier in shared memory. Each of its phases ends once the expected bytes have been stored.
TE_DEVICE void init_byte_barrier(std::uint64_t* barrier) {
  TE_CLUSTER_ASM("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" : : "r"(
      shared_address(barrier)));
}

// One thread calls this in each phase, before or after the bytes come.
TE_DEVICE void expect_bytes(std::uint64_t* barrier, int bytes) {
  TE_CLUSTER_ASM(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" : : "r"(shared_address(barrier)),
      "r"(bytes));
}

TE_DEVICE void wait_for_bytes(std::uint64_t* barrier, unsigned parity) {
  TE_CLUSTER_ASM(
      "{ .reg .pred done; again:"
      "  mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], %1;"
      "  @!done bra again; }" : : "r"(shared_address(barrier)),
      "r"(parity));
}

// Stores x where another block of the cluster has `address`, and counts it on that block's barrier.
TE_DEVICE void store_in_block(int block, uint4* address, uint4 x, std::uint64_t* barrier) {
  TE_CLUSTER_ASM(
      "{ .reg .b32 to, counted;"
      "  mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 counted, %2, %0;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      "    [to], {%3,%4,%5,%6}, [counted]; }" : : "r"(block),
      "r"(shared_address(address)), "r"(shared_address(barrier)), "r"(x.x), "r"(x.y), "r"(x.z),
      "r"(x.w));
}

#undef TE_CLUSTER_ASM

}  // namespace torch_ext::cuda
