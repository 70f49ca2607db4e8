#include "ops/sequence_call.h"

#include "ops/device.h"

namespace torch_ext {

SequenceCall::SequenceCall(const SequenceArguments& arguments, bool saves,
                           const BackwardArguments* backward)
    : arguments(arguments),
      saves(saves),
      backward(backward),
      device_(enter_device(arguments.input, "input")),
      dtype_(arguments.input.scalar_type()),
      arithmetic_(arithmetic_dtype(dtype_, "input")) {
  kept_.reserve(arguments.weights.size() + 8);
  results_.reserve(4);
  if (arguments.batch_sizes) {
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
  batch_.step_offsets = on_device(table, "batch_sizes");
  batch_.lengths = batch_.step_offsets + batch_.steps;
}

void SequenceCall::take_lengths() {
  const Tensor lengths = as_indices(*arguments.lengths, "lengths");
  TE_CHECK(lengths.numel() == batch_.size, "lengths must have one entry for each of the ",
           batch_.size, " sequences, got ", lengths.numel());
  if (device::on_host(lengths)) {
    Batch host = batch_;
    if (!arguments.input.is_cpu()) host.offsets = nullptr;  // the kernel checks against those
    host.lengths = read<int64_t>(lengths);
    for (int64_t b = 0; b < host.size; ++b) {
      TE_CHECK(host.valid(b), "lengths[", b, "] must lie in [0, ", host.room(b), "], got ",
               host.lengths[b]);
    }
  }
  batch_.lengths = on_device(lengths, "lengths");
}

const int64_t* SequenceCall::on_device(const Tensor& indices, const char* name) {
  if (indices.is_cpu() && !arguments.input.is_cpu()) {
    return read<int64_t>(
        keep(torch::stable::to(indices, arguments.input.device(), /*non_blocking=*/true)));
  }
  check_same_device(indices, name, arguments.input);
  return read<int64_t>(keep(indices));
}

void SequenceCall::expect_counts(size_t weights, size_t states) const {
  TE_CHECK(arguments.weights.size() == weights, "weights must have ", weights, " entries, got ",
           arguments.weights.size());
  TE_CHECK(arguments.states.size() == states, "states must have ", states, " entries, got ",
           arguments.states.size());
  TE_CHECK(!backward || backward->grads.size() == 1 + states, "grads must have ", 1 + states,
           " entries, got ", backward->grads.size());
}

int64_t SequenceCall::matrix_size(const OptionalTensor& matrix, Name name, int dim) const {
  TE_CHECK(matrix, name, " must be a tensor, got None");
  const Shape shape = matrix->sizes();
  TE_CHECK(shape.size() == 2 && shape[dim] >= 1 && shape[dim] <= kMaxWidth, name,
           " must be a matrix with 1 to ", kMaxWidth, dim ? " columns" : " rows", ", got shape ",
           describe(shape));
  return shape[dim];
}

Steps<const bool> SequenceCall::reset() {
  if (!arguments.reset) return {};
  const Tensor& reset = *arguments.reset;
  const Shape leading = arguments.input.sizes().slice(0, arguments.input.dim() - 1);
  check_same_device(reset, "reset", arguments.input);
  TE_CHECK(reset.scalar_type() == ScalarType::Bool, "reset must be bool, got ",
           describe(reset.scalar_type()));
  TE_CHECK(reset.sizes().equals(leading), "reset must have the input's leading shape ",
           describe(leading), ", got ", describe(reset.sizes()));
  return steps_of<const bool>(reset);
}

SequenceCall::SequenceShape SequenceCall::sequence_shape(int64_t width) const {
  const Shape shape = arguments.input.sizes();
  return shape.size() == 3 ? SequenceShape{{shape[0], shape[1], width}, 3}
                           : SequenceShape{{shape[0], width}, 2};
}

Tensor SequenceCall::widened(const Tensor& tensor, Name name, Shape shape,
                             const char* meaning) const {
  check_same_device(tensor, name.text, arguments.input);
  TE_CHECK(tensor.scalar_type() == dtype_, "input and ", name, " must have the same dtype, got ",
           describe(dtype_), " and ", describe(tensor.scalar_type()));
  TE_CHECK(tensor.sizes().equals(shape), name, " must have shape ", describe(shape), " (", meaning,
           "), got ", describe(tensor.sizes()));
  return dtype_ == arithmetic_ ? tensor : as_dtype(tensor, arithmetic_);
}

const Tensor& SequenceCall::checked_saved(Shape shape) {
  const Tensor& saved = backward->saved;
  check_same_device(saved, "saved", arguments.input);
  TE_CHECK(saved.scalar_type() == arithmetic_ && saved.sizes().equals(shape), "saved must be ",
           describe(arithmetic_), " of shape ", describe(shape), ", got ",
           describe(saved.scalar_type()), " of shape ", describe(saved.sizes()));
  return keep(as_contiguous(saved));
}

Tensors SequenceCall::take_results() {
  if (dtype_ != arithmetic_) {
    for (Tensor& result : results_) result = as_dtype(result, dtype_);
  }
  if (saved_) results_.push_back(*saved_);
  return std::move(results_);
}

void check_activation_count(const ActivationList& list, size_t count) {
  TE_CHECK(!list || list->size() == 3 * count, "activations must hold ", count,
           " triples of kind, alpha and beta, got ", list->size(), " numbers");
}

void check_limit(double limit, const char* name) {
  TE_CHECK(limit >= 0, name, " must be positive, or zero for none, got ", limit);
}

}  // namespace torch_ext
