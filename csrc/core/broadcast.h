// The calls from ops/ into a backend's broadcast and its adjoint.
#pragma once

#include "core/common.h"

namespace torch_ext {

// More than the 8 that users get, since each level of vmap adds one.
constexpr int kMaxBroadcastDims = 16;

struct BroadcastDim {
  int64_t size;
  int64_t stride;  // in the contiguous input, in elements; zero where it is repeated
};

// Innermost first. Dims of size 1 are left out and like neighbours merged, so kept and repeated
// dims alternate.
using BroadcastDims = FixedList<BroadcastDim, kMaxBroadcastDims>;

namespace backend {

void broadcast(const BroadcastDims& dims, int64_t element_bytes, const char* input, char* output);

// Sums [outer, count, inner] to [outer, inner] in a fixed order. No size is zero.
template <class T>
void sum_middle(const T* input, int64_t outer, int64_t count, int64_t inner, T* output);

}  // namespace backend
}  // namespace torch_ext
