// The arguments of a frozen op: its `dtype`, and matrices in the layout of core/packed.h.
#pragma once

#include "cells/setup.h"
#include "core/packed.h"
#include "ops/constants.h"
#include "ops/tensors.h"

namespace torch_ext {

inline Precision packed_precision(int64_t dtype) {
  return {Format::kFloat32, decode(kPackedCodes, dtype, "dtype"), true, dtype == kScaledInt8};
}

inline void check_packed(const Tensor& tensor, Name name, Precision precision, int64_t rows,
                         int64_t depth) {
  TE_CHECK(precision.operand != Format::kInt8 || depth <= kMaxInt8Depth, name, " may have at most ",
           kMaxInt8Depth, " columns in int8, got ", depth);
  const int64_t words[] = {ceil_div(rows, kPackedRows) + precision.column_scales,
                           packed_lines(precision.operand, depth), kPackedRows};
  admit(tensor, name, tensor);
  TE_CHECK(dtype_of(tensor) == ScalarType::Int, name.text, " must be int32, got ",
           describe(dtype_of(tensor)));
  check_shape(describe(tensor.sizes()), name, {words, 3}, "as it is packed");
}

}  // namespace torch_ext
