// Sums across the threads of a block, in a fixed order. Every thread must make each call.
#pragma once

#include "cuda/launch.h"

namespace torch_ext::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

struct Add {
  template <class T>
  TE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Greater {
  TE_DEVICE int64_t operator()(int64_t a, int64_t b) const { return greater(a, b); }
};

// Each warp's last lane publishes its value; then all threads may read every warp's.
template <class T>
TE_DEVICE const T* publish(T value) {
  T* slots = reinterpret_cast<T*>(shared_bytes());
  __syncthreads();  // the previous values may still have readers
  if (threadIdx.x % kWarp == kWarp - 1) slots[threadIdx.x / kWarp] = value;
  __syncthreads();
  return slots;
}

// Combines the values of each run of `size` threads, a multiple of the warp, for all of them.
template <class T, class Combine = Add>
TE_DEVICE T reduce(T value, int size = kThreads, Combine combine = {}) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  const T* warps = publish(value) + threadIdx.x / size * (size / kWarp);
  T total = warps[0];
  for (int warp = 1; warp < size / kWarp; ++warp) total = combine(total, warps[warp]);
  return total;
}

// Returns `total` plus the values of the threads before this one, and adds all values to `total`.
TE_DEVICE int64_t running_sum(int64_t value, int64_t& total) {
  int64_t through = value;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (int(threadIdx.x % kWarp) >= distance) through += earlier;
  }
  const int64_t* warps = publish(through);
  int64_t before = through - value;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    if (warp == int(threadIdx.x / kWarp)) before += total;
    total += warps[warp];
  }
  return before;
}

}  // namespace torch_ext::cuda
