#include "core/mask.h"

#include "ops/registry.h"
#include "ops/tensors.h"

namespace torch_ext {
namespace {

Tensor checked_mask(const Tensor& mask) {
  TE_CHECK(dtype_of(mask) == ScalarType::Bool && mask.dim() == 2,
           "mask must be bool of shape [batch, time], got ", describe(dtype_of(mask)), " of shape ",
           describe(mask.sizes()));
  return as_contiguous(mask);
}

// The arguments that packing and unpacking share, checked and kept alive.
class MaskArguments {
 public:
  MaskArguments(const Tensor& data, const Tensor& mask, const Tensor& offsets,
                const OptionalTensor& lengths)
      : mask_(checked_mask(mask)),
        offsets_(indices(offsets, "offsets", mask.size(0) + 1, data)),
        element_bytes_(data.element_size()) {
    admit(mask, "mask", data);
    if (lengths) lengths_ = indices(*lengths, "lengths", mask.size(0), data);
  }

  Masking masking(int64_t rows, Shape features) const {
    Masking call{{}, read<unsigned char>(mask_), mask_.size(1), element_bytes_};
    call.jagged = {mask_.size(0), rows, rows, lengths_ ? read<int64_t>(*lengths_) : nullptr,
                   read<int64_t>(offsets_)};
    for (int64_t size : features) call.row_bytes *= size;
    return call;
  }

 private:
  static Tensor indices(const Tensor& tensor, const char* name, int64_t count, const Tensor& data) {
    admit(tensor, name, data);
    const Tensor result = as_indices(tensor, name);
    TE_CHECK(result.numel() == count, name, " must have ", count,
             " entries to match the mask's batch size, got ", result.numel());
    return result;
  }

  Tensor mask_, offsets_;
  OptionalTensor lengths_;
  int64_t element_bytes_;
};

Tensor empty_rows(std::vector<int64_t> shape, Shape features, ScalarType dtype) {
  shape.insert(shape.end(), features.begin(), features.end());
  return empty(shape, dtype);
}

bool has_contiguous_rows(const Tensor& padded) {
  const Shape sizes = padded.sizes(), strides = padded.strides();
  int64_t expected = 1;
  for (size_t dim = sizes.size(); dim-- > 2; expected *= sizes[dim]) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
  }
  return true;
}

// The three counts come back as the sizes of an empty tensor, which a compiled graph can carry.
Tensors mask_offsets(const Tensor& given) {
  const auto device = enter_device(given, "mask");
  const Tensor mask = checked_mask(given), offsets = empty({mask.size(0) + 1}, ScalarType::Long);
  const MaskCounts counts = backend::mask_offsets(read<unsigned char>(mask), mask.size(0),
                                                  mask.size(1), write<int64_t>(offsets));
  return {offsets, empty({counts.total, counts.shortest, counts.longest, 0}, ScalarType::Bool)};
}

Tensor mask_pack(const Tensor& input, const Tensor& mask, const Tensor& offsets,
                 const OptionalTensor& lengths, int64_t rows) {
  const auto device = enter_device(input, "input");
  const MaskArguments arguments(input, mask, offsets, lengths);
  TE_CHECK(input.dim() >= 2 && input.sizes().slice(0, 2).equals(mask.sizes()),
           "input must start with the mask's shape ", describe(mask.sizes()), ", got ",
           describe(input.sizes()));
  TE_CHECK(rows >= 0, "rows must not be negative, got ", rows);
  const Tensor padded = has_contiguous_rows(input) ? input : as_contiguous(input);
  const Shape features = padded.sizes().slice(2);
  const Tensor values = empty_rows({rows}, features, dtype_of(input));
  const int64_t bytes = input.element_size();
  backend::mask_pack(arguments.masking(rows, features),
                     {read<char>(padded), padded.stride(0) * bytes, padded.stride(1) * bytes},
                     write<char>(values));
  return values;
}

Tensor mask_unpack(const Tensor& input, const Tensor& mask, const Tensor& offsets,
                   const OptionalTensor& lengths, const OptionalTensor& padding) {
  const auto device = enter_device(input, "values");
  const MaskArguments arguments(input, mask, offsets, lengths);
  TE_CHECK(input.dim() >= 1, "values must have shape [rows, ...], got a scalar");
  if (padding) {
    admit(*padding, "padding", input);
    TE_CHECK(padding->numel() == 1 && dtype_of(*padding) == dtype_of(input), "padding must be one ",
             describe(dtype_of(input)), " element, got ", describe(dtype_of(*padding)),
             " of shape ", describe(padding->sizes()));
  }
  const Tensor values = as_contiguous(input);
  const Shape features = values.sizes().slice(1);
  const Tensor padded = empty_rows({mask.size(0), mask.size(1)}, features, dtype_of(input));
  backend::mask_unpack(arguments.masking(values.size(0), features), read<char>(values),
                       padding ? read<char>(*padding) : nullptr, input.element_size(),
                       write<char>(padded));
  return padded;
}

const bool kMaskDeclared =
    register_op("mask_offsets", "(Tensor mask) -> Tensor[]", TORCH_BOX(&mask_offsets)) &&
    register_with_inference(
        "mask_pack",
        "(Tensor input, Tensor mask, Tensor offsets, Tensor? lengths, SymInt rows) -> Tensor",
        TORCH_BOX(&mask_pack)) &&
    register_with_inference(
        "mask_unpack",
        "(Tensor values, Tensor mask, Tensor offsets, Tensor? lengths, Tensor? padding) -> Tensor",
        TORCH_BOX(&mask_unpack));

}  // namespace
}  // namespace torch_ext
