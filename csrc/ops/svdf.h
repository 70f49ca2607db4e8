#pragma once

#include "ops/sequence_call.h"

namespace torch_ext {

constexpr const char* kSvdfOptions =
    "int rank=1, float[]? activation=None, int operands=0, SymInt longest=0";

void run_svdf(SequenceCall& call, int64_t rank, const ActivationList& activation, int64_t operands,
              int64_t longest);

}  // namespace torch_ext
