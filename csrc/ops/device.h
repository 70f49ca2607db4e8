// What differs between the libraries that the ops are linked into. Each has one device_*.cpp.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <memory>

namespace torch_ext::device {

const char* dispatch_key();
bool defines_schemas();  // exactly one loaded library does
std::int32_t type();
std::int32_t current_index();

// Makes the tensor's device current for as long as the result lives.
std::shared_ptr<void> make_current(const torch::stable::Tensor& tensor);

// Whether reading the tensor's values would cost no synchronisation.
bool on_host(const torch::stable::Tensor& tensor);

void addmm(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b, double beta);

}  // namespace torch_ext::device
