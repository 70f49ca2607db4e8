// What a thread reads from global memory, copied to shared memory some steps ahead. A load into a
// register would not do: the compiler waits for it with the product's own loads.
#pragma once

#include "cuda/resident/layout.h"

namespace torch_ext::cuda::resident {

// One step's values, which must be taken in the order in which they were fetched.
class Prefetched {
 public:
  TE_DEVICE explicit Prefetched(unsigned* first) : word_(first) {}

  TE_DEVICE void fetch(const float* address) { copy_async(next(), address); }
  TE_DEVICE float take() { return __uint_as_float(*next()); }

  // A copy has at least four aligned bytes, so a narrower value comes with its neighbours.
  TE_DEVICE void fetch_bits(const void* address, int bytes) {
    copy_async(next(), static_cast<const char*>(address) - skew(address), skew(address) + bytes);
  }
  TE_DEVICE unsigned take_bits(const void* address) { return *next() >> 8 * skew(address); }

 private:
  static TE_DEVICE int skew(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) % 4;
  }
  TE_DEVICE unsigned* next() { return (word_ += kThreads) - kThreads; }

  unsigned* word_;
};

template <int kAhead>
class PrefetchRing {
 public:
  TE_DEVICE explicit PrefetchRing(const Layout& layout) : layout_(layout) {}

  // Calls take(Prefetched) on the oldest step's values, and fetch(Prefetched) to replace them.
  template <class Take, class Fetch>
  TE_DEVICE void advance(const Take& take, const Fetch& fetch) {
    const Prefetched values(reinterpret_cast<unsigned*>(shared_memory<char>() + oldest_));
    wait_for_copies<kAhead - 1>();
    take(values);
    fetch(values);
    commit_copies();
    if (kAhead == 1) return;
    // The ring is the last thing in shared memory.
    oldest_ += layout_.prefetch_bytes;
    if (oldest_ >= layout_.shared_bytes) oldest_ -= kAhead * layout_.prefetch_bytes;
  }

 private:
  const Layout& layout_;
  int oldest_ = layout_.prefetched + threadIdx.x * sizeof(unsigned);
};

}  // namespace torch_ext::cuda::resident
