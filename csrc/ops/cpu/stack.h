// A frozen module's layers, kept under a number of the caller's choosing.
#pragma once

#include "ops/prepared.h"
#include "ops/sequence_call.h"

namespace torch_ext {

// Appends the layer that was prepared from these arguments.
void add_to_stack(int64_t number, PreparedLayer layer, const SequenceArguments& arguments);

}  // namespace torch_ext
