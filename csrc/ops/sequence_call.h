// One call of a sequence op: checks the arguments that all of them share, turns tensors into
// pointers and collects the results.
#pragma once

#include "cells/setup.h"
#include "core/batch.h"
#include "core/precision.h"
#include "ops/tensors.h"

namespace torch_ext {

struct PreparedLayer;

struct SequenceArguments {
  const Tensor& input;
  const OptionalTensors &weights, &states;
  const OptionalTensor &lengths, &offsets, &batch_sizes, &reset;
  bool batch_first;
  bool one_step = false;  // the tensors lack the dims for time and direction, and no output is made
};

struct BackwardArguments {
  const OptionalTensors& grads;  // one for each result of forward
  const Tensor& saved;
  bool wants_input, wants_weights;
};

// That `count` lengths fit the batch. Their values are checked if it points to them.
void check_lengths(const Batch& batch, int64_t count);

// Forward results: the output, the final states, any others, then what is saved, if anything.
// Backward results: the gradients of the input and of the weights given, if wanted, then of the
// states given. Results appear in the order in which they are asked for, in the input's dtype.
class SequenceCall {
 public:
  SequenceCall(const SequenceArguments& arguments, bool saves, const BackwardArguments* backward);

  const SequenceArguments& arguments;
  const bool saves;
  const BackwardArguments* const backward;

  const Batch& batch() const { return batch_; }
  int64_t input_size() const { return input_size_; }
  ScalarType arithmetic() const { return arithmetic_; }

  // The type of the arrays that the kernels get. Half types are widened unless they are kept.
  ScalarType stored() const { return stored_; }
  void keep_half_types() { stored_ = dtype_; }

  // ops/constants.h has the codes of `operands`, and of `dtype` below.
  Precision precision(int64_t operands) const;

  // Has weight() leave matrices of a half type as they are, and says so in `precision`.
  void keep_half_matrices(Precision& precision);

  // For a frozen layer, whose products' matrices come as in core/packed.h. `shapes` has each
  // weight's rows and depth, or two zeros if it is not packed. With `prepared`, the op fills that
  // in and runs nothing.
  void take_packed_matrices(int64_t dtype, const std::vector<int64_t>& shapes,
                            PreparedLayer* prepared);
  PreparedLayer* prepared() const { return prepared_; }

  // For a weight that may be a product's matrix, in place of its tensor's shape and of values().
  std::optional<Sizes> weight_sizes(size_t index) const;
  const void* weight(size_t index, Name name, Shape shape, const char* meaning);

  // Tells a jagged batch that no sequence is longer. Zero says nothing.
  void bound_lengths(int64_t longest);

  const OptionalTensors& checked_grads(size_t count) const;

  // Checks a float tensor against its shape, which `meaning` spells out. Null for an absent one.
  template <class U>
  const U* values(const OptionalTensor& tensor, Name name, Shape shape, const char* meaning) {
    if (!tensor) return nullptr;
    return read<U>(keep(as_contiguous(as_stored(*tensor, name, shape, meaning))));
  }

  const bool* flags(const Tensor& tensor, const char* name, Shape shape, const char* meaning);

  // Sequences of the stored type have strides in bytes.
  Steps<const char> input();
  Steps<const char> sequence(const OptionalTensor& tensor, const char* name, int64_t width);
  Steps<const bool> reset();
  Steps<const std::uint8_t> step_bytes(const Tensor& tensor, const char* name, int64_t width);

  template <class U>
  U* result(Shape shape, ScalarType dtype) {
    return write<U>(results_.emplace_back(empty(shape, dtype)));
  }

  // A result in the input's form, with `width` features.
  Steps<char> sequence_result(int64_t width, ScalarType dtype);

  // What forward keeps for backward; null in inference.
  template <class T>
  T* saved(Shape shape) {
    if (backward) return const_cast<T*>(read<T>(checked_saved(shape)));
    return saves ? write<T>(saved_.emplace(empty(shape, arithmetic_))) : nullptr;
  }

  Tensors take_results();

 private:
  struct SequenceShape {
    int64_t sizes[3];
    size_t rank;
    operator Shape() const { return {sizes, rank}; }
  };

  SequenceShape sequence_shape(int64_t width) const;
  void describe_dense();
  void describe_jagged();
  void describe_packed();
  void take_lengths();

  const int64_t* on_device(const Tensor& indices, const char* name);
  void check_typed(const Tensor& tensor, const char* name, ScalarType dtype) const;
  const Tensor& checked(const Tensor& tensor, Name name, Shape shape, const char* meaning) const;
  Tensor as_stored(const Tensor& tensor, Name name, Shape shape, const char* meaning) const;
  const Tensor& checked_saved(Shape shape);
  const Tensor& keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  template <class Byte>
  Steps<Byte> steps_of(const Tensor& tensor);

  std::shared_ptr<void> device_;
  ScalarType dtype_, arithmetic_, stored_;
  bool keeps_half_matrices_ = false;
  int64_t input_size_ = 0;
  Batch batch_;
  Tensors kept_, results_;
  OptionalTensor saved_;
  std::optional<Precision> packed_;
  const int64_t* packed_shapes_ = nullptr;
  PreparedLayer* prepared_ = nullptr;
};

}  // namespace torch_ext
