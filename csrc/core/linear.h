// A frozen Linear, on the CPU.
#pragma once

#include "core/precision.h"

namespace torch_ext {

// output = input weight^T + bias. The weight is packed, the rest contiguous, and the bias may be
// null.
struct PackedLinear {
  Precision precision;
  int64_t rows, in_features, out_features;
  const float* input;
  const void* weight;
  const float* bias;
  float* output;
};

namespace backend {

void run_linear(const PackedLinear& call);

}  // namespace backend
}  // namespace torch_ext
