// _linear_frozen: torch's `linear`, with a weight in the layout of core/packed.h.
#include "core/linear.h"

#include "ops/packed.h"
#include "ops/registry.h"

namespace torch_ext {
namespace {

Tensor frozen_linear(int64_t dtype, int64_t out_features, const Tensor& input, const Tensor& weight,
                     const OptionalTensor& bias) {
  admit(input, "input", input);
  TE_CHECK(dtype_of(input) == ScalarType::Float && input.dim() > 0,
           "input must be float32 and have features, got ", describe(dtype_of(input)), " ",
           describe(input.sizes()));
  std::vector<int64_t> shape(input.sizes().begin(), input.sizes().end());
  const int64_t in_features = std::exchange(shape.back(), out_features);
  for (const int64_t size : {in_features, out_features}) {
    TE_CHECK(size >= 1 && size <= kMaxWidth, "a frozen Linear has 1 to ", kMaxWidth,
             " features, got ", size);
  }
  const Precision precision = packed_precision(dtype);
  check_packed(weight, "weight", precision, out_features, in_features);
  OptionalTensor offsets;
  if (bias) {
    admit(*bias, "bias", input);
    TE_CHECK(dtype_of(*bias) == ScalarType::Float, "bias must be float32, got ",
             describe(dtype_of(*bias)));
    check_shape(describe(bias->sizes()), "bias", {&out_features, 1}, "out_features");
    offsets = as_contiguous(*bias);
  }
  const Tensor rows = as_contiguous(input), words = as_contiguous(weight);
  Tensor output = empty({shape.data(), shape.size()}, ScalarType::Float);
  backend::run_linear({precision, input.numel() / in_features, in_features, out_features,
                       read<float>(rows), read<void>(words),
                       offsets ? read<float>(*offsets) : nullptr, write<float>(output)});
  return output;
}

// Saved programs hold this name and the arguments' order.
const bool kLinearDeclared = register_op(
    "_linear_frozen",
    "(int dtype, int out_features, Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    TORCH_BOX(&frozen_linear));

}  // namespace
}  // namespace torch_ext
