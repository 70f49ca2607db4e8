// A call has three number types: the stored one, the matrix operands', and the arithmetic's. The
// last is the kernels' template argument T, float or double, and the type of all sums and states.
#pragma once

#include "core/common.h"

namespace torch_ext {

// TensorFloat32 lies in memory as float32; a product may drop its last 13 bits. Int8 is only
// ever the operand of packed matrices.
enum class Format : int { kFloat64, kFloat32, kTensorFloat32, kBFloat16, kFloat16, kInt8 };

TE_INLINE bool is_half(Format format) {
  return format == Format::kBFloat16 || format == Format::kFloat16;
}
TE_INLINE int bytes_of(Format format) {
  return is_half(format) ? 2 : format == Format::kFloat64 ? 8 : 4;
}

template <class T>
constexpr Format kFormatOf = sizeof(T) == 8 ? Format::kFloat64 : Format::kFloat32;

struct Precision {
  Format stored;        // of the arrays that a call points to
  Format operand;       // the narrowest that a matrix product may round its operands to
  bool packed = false;  // whether the matrices come in that type, as in core/packed.h; CPU only
  bool column_scales = false;  // whether packed int8 matrices have those
  bool half_matrices = false;  // whether unpacked ones come as `operand`, not `stored`; CPU only

  TE_INLINE Format matrices() const { return half_matrices ? operand : stored; }
};

namespace backend {

// If not, the ops widen half types, except a cell's matrices, and the stored type is always the
// arithmetic's.
bool reads_half_types();

}  // namespace backend
}  // namespace torch_ext
