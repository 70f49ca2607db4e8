#include "ops/sequence_call.h"

#include "ops/device.h"
#include "ops/packed.h"

namespace torch_ext {

SequenceCall::SequenceCall(const SequenceArguments& arguments, bool saves,
                           const BackwardArguments* backward)
    : arguments(arguments),
      saves(saves),
      backward(backward),
      device_(enter_device(arguments.input, "input")),
      dtype_(dtype_of(arguments.input)),
      arithmetic_(arithmetic_dtype(dtype_, "input")),
      stored_(arithmetic_) {
  kept_.reserve(arguments.weights.size() + 8);
  results_.reserve(4);
  if (arguments.one_step) {
    batch_.steps = 1;
    batch_.size = batch_.rows = arguments.input.size(0);
  } else if (arguments.batch_sizes) {
    describe_packed();
  } else if (arguments.offsets) {
    describe_jagged();
  } else {
    describe_dense();
  }
  if (arguments.lengths) take_lengths();
  input_size_ = arguments.input.sizes().back();
  TE_CHECK(input_size_ <= kMaxWidth, "input may have at most ", kMaxWidth, " features, got ",
           input_size_);
}

void SequenceCall::describe_dense() {
  const Shape shape = arguments.input.sizes();
  TE_CHECK(shape.size() == 3, "input must have shape ",
           arguments.batch_first ? "[batch, time, features]" : "[time, batch, features]", ", got ",
           describe(shape));
  batch_.steps = shape[arguments.batch_first];
  batch_.size = shape[!arguments.batch_first];
  batch_.rows = batch_.steps * batch_.size;
  batch_.batch_first = arguments.batch_first;
}

void SequenceCall::describe_jagged() {
  const Shape shape = arguments.input.sizes();
  TE_CHECK(shape.size() == 2, "jagged input must have values of shape [rows, features], got ",
           describe(shape));
  const Tensor offsets = as_indices(*arguments.offsets, "offsets");
  TE_CHECK(offsets.numel() > 0,
           "offsets must hold one more entry than there are sequences, got none");
  batch_.size = offsets.numel() - 1;
  batch_.steps = batch_.rows = shape[0];
  if (device::on_host(offsets)) {
    Batch host = batch_;
    host.offsets = read<int64_t>(offsets);
    for (int64_t b = 0; b < host.size; ++b) {
      TE_CHECK(host.room(b) >= 0, "offsets must rise within [0, ", host.rows, "], got ",
               host.offsets[b], " then ", host.offsets[b + 1], " at index ", b);
    }
  }
  batch_.offsets = on_device(offsets, "offsets");
}

void SequenceCall::describe_packed() {
  const Shape shape = arguments.input.sizes();
  TE_CHECK(shape.size() == 2, "packed input must have data of shape [rows, features], got ",
           describe(shape));
  TE_CHECK(!arguments.lengths && !arguments.offsets,
           "packed input carries its own lengths: lengths and offsets must be None");
  TE_CHECK(arguments.batch_sizes->is_cpu(), "batch_sizes must be on the CPU");
  const Tensor counts = as_indices(*arguments.batch_sizes, "batch_sizes");
  const int64_t* sizes = read<int64_t>(counts);
  batch_.steps = counts.numel();
  batch_.size = batch_.steps ? sizes[0] : 0;
  batch_.rows = shape[0];
  int64_t total = 0;
  for (int64_t t = 0; t < batch_.steps; total += sizes[t++]) {
    TE_CHECK(sizes[t] >= 1 && sizes[t] <= (t ? sizes[t - 1] : batch_.rows),
             "batch_sizes must be positive, never rise, and add up to ", batch_.rows, ", got ",
             sizes[t], " at index ", t);
  }
  TE_CHECK(total == batch_.rows, "batch_sizes must add up to ", batch_.rows, ", got ", total);

  const Tensor table = torch::stable::new_empty(counts, {batch_.steps + batch_.size});
  int64_t *step_offsets = write<int64_t>(table), *lengths = step_offsets + batch_.steps;
  for (int64_t t = 0, row = 0; t < batch_.steps; row += sizes[t++]) {
    step_offsets[t] = row;
    for (int64_t b = t + 1 < batch_.steps ? sizes[t + 1] : 0; b < sizes[t]; ++b) lengths[b] = t + 1;
  }
  keep(table);
  batch_.host_lengths = lengths;
  batch_.step_offsets = on_device(table, "batch_sizes");
  batch_.lengths = batch_.step_offsets + batch_.steps;
}

void check_lengths(const Batch& batch, int64_t count) {
  TE_CHECK(count == batch.size, "lengths must have one entry for each of the ", batch.size,
           " sequences, got ", count);
  for (int64_t b = 0; batch.lengths && b < batch.size; ++b) {
    TE_CHECK(batch.valid(b), "lengths[", b, "] must lie in [0, ", batch.room(b), "], got ",
             batch.lengths[b]);
  }
}

void SequenceCall::take_lengths() {
  const Tensor lengths = as_indices(*arguments.lengths, "lengths");
  Batch host = batch_;
  if (!arguments.input.is_cpu()) host.offsets = nullptr;  // the kernel checks against those
  host.lengths = batch_.host_lengths =
      device::on_host(lengths) ? read<int64_t>(keep(lengths)) : nullptr;
  check_lengths(host, lengths.numel());
  batch_.lengths = on_device(lengths, "lengths");
}

const int64_t* SequenceCall::on_device(const Tensor& indices, const char* name) {
  if (indices.is_cpu() && !arguments.input.is_cpu()) {
    return read<int64_t>(
        keep(torch::stable::to(indices, arguments.input.device(), /*non_blocking=*/true)));
  }
  admit(indices, name, arguments.input);
  return read<int64_t>(keep(indices));
}

Precision SequenceCall::precision(int64_t operands) const {
  const Format asked = decode(kOperandCodes, operands, "operands");
  if (packed_) return *packed_;
  // TF32 holds a half type exactly.
  const bool as_asked =
      dtype_ == ScalarType::Float || (asked == Format::kTensorFloat32 && dtype_ != arithmetic_);
  return {format_of(stored_), as_asked ? asked : format_of(dtype_)};
}

void SequenceCall::keep_half_matrices(Precision& precision) {
  keeps_half_matrices_ = dtype_ != stored_ && precision.operand == format_of(dtype_);
  precision.half_matrices = keeps_half_matrices_;
}

void SequenceCall::take_packed_matrices(int64_t dtype, const std::vector<int64_t>& shapes,
                                        PreparedLayer* prepared) {
  TE_CHECK(shapes.size() == 2 * arguments.weights.size(),
           "shapes must have two entries for each of the ", arguments.weights.size(),
           " weights, got ", shapes.size());
  check_typed(arguments.input, "input", ScalarType::Float);
  packed_ = packed_precision(dtype);
  packed_shapes_ = shapes.data();
  prepared_ = prepared;
}

std::optional<Sizes> SequenceCall::weight_sizes(size_t index) const {
  const OptionalTensor& tensor = arguments.weights[index];
  const bool packed = packed_ && tensor && packed_shapes_[2 * index];
  return packed ? Sizes{packed_shapes_ + 2 * index, 2} : sizes_of(tensor);
}

const void* SequenceCall::weight(size_t index, Name name, Shape shape, const char* meaning) {
  const OptionalTensor& tensor = arguments.weights[index];
  if (keeps_half_matrices_ && shape.size() == 2) {
    return read<void>(keep(as_contiguous(checked(*tensor, name, shape, meaning))));
  }
  if (!packed_ || shape.size() != 2) return values<void>(tensor, name, shape, meaning);
  TE_CHECK(packed_shapes_[2 * index], name, " must be packed, got a plain tensor");
  check_shape(*weight_sizes(index), name, describe(shape), meaning);
  check_packed(*tensor, name, *packed_, shape[0], shape[1]);
  return read<void>(keep(as_contiguous(*tensor)));
}

void SequenceCall::bound_lengths(int64_t longest) {
  TE_CHECK(longest >= 0, "longest must be a length, or zero if unknown, got ", longest);
  // On the host the lengths themselves are at hand.
  if (longest == 0 || !arguments.offsets || device::on_host(arguments.input)) return;
  batch_.steps = lesser(batch_.steps, longest);
  batch_.steps_are_tight = true;
}

const OptionalTensors& SequenceCall::checked_grads(size_t count) const {
  TE_CHECK(backward->grads.size() == count, "grads must have ", count, " entries, got ",
           backward->grads.size());
  return backward->grads;
}

template <class Byte>
Steps<Byte> SequenceCall::steps_of(const Tensor& tensor) {
  const bool has_features = tensor.dim() == arguments.input.dim();
  const Tensor& rows =
      keep(has_features && tensor.strides().back() != 1 ? as_contiguous(tensor) : tensor);
  Byte* data = const_cast<Byte*>(read<Byte>(rows));
  const Shape strides = rows.strides();
  const int64_t bytes = rows.element_size();
  if (arguments.one_step) return {data, strides[0] * bytes, batch_.size * strides[0] * bytes};
  if (!batch_.dense()) return {data, strides[0] * bytes, strides[0] * bytes};
  return {data, strides[!arguments.batch_first] * bytes, strides[arguments.batch_first] * bytes};
}

Steps<const char> SequenceCall::input() {
  return steps_of<const char>(as_dtype(arguments.input, stored_));
}

Steps<const char> SequenceCall::sequence(const OptionalTensor& tensor, const char* name,
                                         int64_t width) {
  if (!tensor) return {};
  return steps_of<const char>(
      as_stored(*tensor, name, sequence_shape(width), "the input's leading dims, features"));
}

Steps<const bool> SequenceCall::reset() {
  if (!arguments.reset) return {};
  const Tensor& reset = *arguments.reset;
  const Shape leading = arguments.input.sizes().slice(0, arguments.input.dim() - 1);
  check_typed(reset, "reset", ScalarType::Bool);
  TE_CHECK(reset.sizes().equals(leading), "reset must have the input's leading shape ",
           describe(leading), ", got ", describe(reset.sizes()));
  return steps_of<const bool>(reset);
}

Steps<const std::uint8_t> SequenceCall::step_bytes(const Tensor& tensor, const char* name,
                                                   int64_t width) {
  check_typed(tensor, name, ScalarType::Byte);
  check_shape(describe(tensor.sizes()), name, describe(sequence_shape(width)),
              "the input's leading dims, directions * size");
  return steps_of<const std::uint8_t>(tensor);
}

const bool* SequenceCall::flags(const Tensor& tensor, const char* name, Shape shape,
                                const char* meaning) {
  check_typed(tensor, name, ScalarType::Bool);
  check_shape(describe(tensor.sizes()), name, describe(shape), meaning);
  return read<bool>(keep(as_contiguous(tensor)));
}

Steps<char> SequenceCall::sequence_result(int64_t width, ScalarType dtype) {
  result<void>(sequence_shape(width), dtype);
  return steps_of<char>(results_.back());
}

SequenceCall::SequenceShape SequenceCall::sequence_shape(int64_t width) const {
  const Shape shape = arguments.input.sizes();
  return shape.size() == 3 ? SequenceShape{{shape[0], shape[1], width}, 3}
                           : SequenceShape{{shape[0], width}, 2};
}

void SequenceCall::check_typed(const Tensor& tensor, const char* name, ScalarType dtype) const {
  admit(tensor, name, arguments.input);
  TE_CHECK(dtype_of(tensor) == dtype, name, " must be ", describe(dtype), ", got ",
           describe(dtype_of(tensor)));
}

const Tensor& SequenceCall::checked(const Tensor& tensor, Name name, Shape shape,
                                    const char* meaning) const {
  admit(tensor, name, arguments.input);
  TE_CHECK(dtype_of(tensor) == dtype_, "input and ", name, " must have the same dtype, got ",
           describe(dtype_), " and ", describe(dtype_of(tensor)));
  check_shape(describe(tensor.sizes()), name, describe(shape), meaning);
  return tensor;
}

Tensor SequenceCall::as_stored(const Tensor& tensor, Name name, Shape shape,
                               const char* meaning) const {
  checked(tensor, name, shape, meaning);
  return dtype_ == stored_ ? tensor : as_dtype(tensor, stored_);
}

const Tensor& SequenceCall::checked_saved(Shape shape) {
  const Tensor& saved = backward->saved;
  check_typed(saved, "saved", arithmetic_);
  check_shape(describe(saved.sizes()), "saved", describe(shape), "as forward returns it");
  return keep(as_contiguous(saved));
}

Tensors SequenceCall::take_results() {
  if (dtype_ != arithmetic_) {
    for (Tensor& result : results_) result = as_dtype(result, dtype_);
  }
  if (saved_) results_.push_back(*saved_);
  return std::move(results_);
}

}  // namespace torch_ext
