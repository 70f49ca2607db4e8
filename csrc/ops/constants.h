// The numbers by which the ops' arguments name a format. Saved programs hold them, so a new one
// goes last. Python asks for them by name, through torch_ext_constant in ops/runtime.cpp.
#pragma once

#include "core/precision.h"

namespace torch_ext {

struct FormatCode {
  const char* name;
  Format format;
};

// `operands`: the narrowest type to which a product may round.
constexpr FormatCode kOperandCodes[] = {{"as stored", Format::kFloat32},
                                        {"TF32", Format::kTensorFloat32},
                                        {"bfloat16", Format::kBFloat16},
                                        {"float16", Format::kFloat16}};

// A frozen op's `dtype`. Release 0.2.0 packed int8 without column scales.
constexpr FormatCode kPackedCodes[] = {{"packed float32", Format::kFloat32},
                                       {"packed bfloat16", Format::kBFloat16},
                                       {"packed int8 of 0.2.0", Format::kInt8},
                                       {"packed int8", Format::kInt8}};
constexpr int kScaledInt8 = 3;

template <int kCount>
Format decode(const FormatCode (&codes)[kCount], int64_t code, const char* argument) {
  TE_CHECK(code >= 0 && code < kCount, argument, " must be 0 (", codes[0].name, ") to ", kCount - 1,
           " (", codes[kCount - 1].name, "), got ", code);
  return codes[code].format;
}

}  // namespace torch_ext
