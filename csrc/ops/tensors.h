// Small conveniences over the stable ABI's tensors.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/common.h"

namespace torch_ext {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;
using Tensors = std::vector<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

std::string describe(Shape shape);
std::string describe(ScalarType dtype);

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

// Checks that the tensor is on this library's kind of device, and makes that device current.
[[nodiscard]] std::shared_ptr<void> enter_device(const Tensor& tensor, const char* name);
void check_same_device(const Tensor& tensor, const char* name, const Tensor& anchor);

template <class T>
const T* read(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* write(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

}  // namespace torch_ext
