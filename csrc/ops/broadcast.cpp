// torch_ext/_broadcast.py infers the result's shape. These ops take it as given.
#include "core/broadcast.h"

#include <algorithm>

#include "ops/registry.h"
#include "ops/tensors.h"

namespace torch_ext {
namespace {

BroadcastDims merged_dims(Shape small, Shape large) {
  TE_CHECK(large.size() <= kMaxBroadcastDims, "shape may have at most ", kMaxBroadcastDims,
           " dims, got ", large.size());
  bool expands = small.size() <= large.size();
  BroadcastDims dims;
  int64_t stride = 1;
  for (size_t back = 1; expands && back <= large.size(); ++back) {
    const int64_t to = large[large.size() - back];
    const int64_t from = back <= small.size() ? small[small.size() - back] : 1;
    expands = to >= 0 && (from == to || from == 1);
    if (to == 1) continue;
    const bool kept = from == to;
    if (dims.size > 0 && (dims[dims.size - 1].stride != 0) == kept) {
      // A product that overflows is never used: allocating the result fails first.
      __builtin_mul_overflow(dims[dims.size - 1].size, to, &dims.items[dims.size - 1].size);
    } else {
      dims.add({to, kept ? stride : 0});
    }
    stride *= from;
  }
  TE_CHECK(expands, "shape ", describe(small), " does not expand to ", describe(large));
  return dims;
}

Tensor broadcast_to(const Tensor& input, const std::vector<int64_t>& shape) {
  const auto device = enter_device(input, "input");
  const BroadcastDims dims = merged_dims(input.sizes(), shape);
  const Tensor output = empty(shape, dtype_of(input));
  if (output.numel() > 0) {
    backend::broadcast(dims, input.element_size(), read<char>(as_contiguous(input)),
                       write<char>(output));
  }
  return output;
}

// One pass per repeated dim, largest first, which leaves the least for the others.
Tensor sum_to(const Tensor& input, const std::vector<int64_t>& shape) {
  const auto device = enter_device(input, "input");
  BroadcastDims dims = merged_dims(shape, input.sizes());
  if (input.numel() == 0) return torch::stable::new_zeros(input, shape);
  const ScalarType arithmetic = arithmetic_dtype(dtype_of(input), "input");
  Tensor current = as_contiguous(as_dtype(input, arithmetic));
  const auto repeats = [](const BroadcastDim& dim) { return dim.stride == 0 ? dim.size : 1; };
  for (bool last = false; !last;) {
    BroadcastDim* const largest =
        std::max_element(dims.items, dims.items + dims.size,
                         [&](const auto& a, const auto& b) { return repeats(a) < repeats(b); });
    const int64_t count = dims.size ? repeats(*largest) : 1;
    int64_t inner = 1;
    for (const BroadcastDim* dim = dims.items; dim < largest; ++dim) inner *= dim->size;
    const int64_t remaining = current.numel() / count;
    if (count == 1) inner = remaining;
    largest->size /= count;
    last =
        std::none_of(dims.begin(), dims.end(), [&](const auto& dim) { return repeats(dim) > 1; });
    const Tensor next = last ? empty(shape, arithmetic) : empty({remaining}, arithmetic);
    dispatch_arithmetic(arithmetic, [&](auto scalar) {
      using T = decltype(scalar);
      backend::sum_middle(read<T>(current), remaining / inner, count, inner, write<T>(next));
    });
    current = next;
  }
  return as_dtype(current, dtype_of(input));
}

constexpr const char* kSignature = "(Tensor input, SymInt[] shape) -> Tensor";
const bool kBroadcastDeclared =
    register_with_inference("broadcast_to", kSignature, TORCH_BOX(&broadcast_to)) &&
    register_with_inference("sum_to", kSignature, TORCH_BOX(&sum_to));

}  // namespace
}  // namespace torch_ext
