// The one place where tensors are admitted, converted and become pointers.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/precision.h"

namespace torch_ext {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;
using Tensors = std::vector<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

inline Sizes describe(Shape shape) { return {shape.data(), shape.size()}; }
std::string describe(ScalarType dtype);

inline std::optional<Sizes> sizes_of(const OptionalTensor& tensor) {
  return tensor ? std::optional(describe(tensor->sizes())) : std::nullopt;
}

// Tensor::scalar_type() fails on any dtype newer than the ABI's target.
ScalarType dtype_of(const Tensor& tensor);
ScalarType dtype_of(Format format);
Format format_of(ScalarType dtype);

// The dtype that arithmetic on `dtype` runs in. Refuses all but the four float types.
ScalarType arithmetic_dtype(ScalarType dtype, const char* name);

template <class Body>
auto dispatch_arithmetic(ScalarType dtype, const Body& body) {
  return dtype == ScalarType::Double ? body(double{}) : body(float{});
}

// Contiguous and uninitialised, on the current device.
Tensor empty(Shape shape, ScalarType dtype);

// These return the tensor itself when it needs no change.
Tensor as_dtype(const Tensor& tensor, ScalarType dtype);
Tensor as_contiguous(const Tensor& tensor);

// A one-dimensional tensor of any integer dtype, as contiguous int64.
Tensor as_indices(const Tensor& tensor, const char* name);

// Every argument passes one of these two, or as_indices, before it is read or copied. They check
// its device, and that its storage holds all its elements. Lazy negations and zeros do not show in
// the stable ABI: the dispatcher sends calls with those to torch_ext/_ops, which resolves them.

// For an op's first tensor, whose device becomes the current one.
[[nodiscard]] std::shared_ptr<void> enter_device(const Tensor& tensor, const char* name);
void admit(const Tensor& tensor, Name name, const Tensor& anchor);

template <class T>
const T* read(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* write(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

}  // namespace torch_ext
