// Stands in for csrc/cuda/instructions.h.
#pragma once

#include <cuda_runtime.h>

#include "core/precision.h"

#define TE_DEVICE inline

namespace torch_ext::cuda {

std::uint16_t float16_bits(float x);
float float16_value(std::uint16_t bits);
inline void prefetch(const void*) {}

}  // namespace torch_ext::cuda
