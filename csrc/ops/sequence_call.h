// One call of a sequence op: checks the arguments that all of them share, turns tensors into
// pointers and collects the results. Half types are widened here, so kernels never see them.
#pragma once

#include "cells/activation.h"
#include "core/batch.h"
#include "ops/tensors.h"

namespace torch_ext {

// Keeps every offset within a record in 32 bits.
constexpr int64_t kMaxWidth = 1 << 24;

struct SequenceArguments {
  const Tensor& input;
  const OptionalTensors &weights, &states;
  const OptionalTensor &lengths, &offsets, &batch_sizes, &reset;
  bool batch_first;
};

struct BackwardArguments {
  const OptionalTensors& grads;  // of the output, then of each state
  const Tensor& saved;
  bool wants_input, wants_weights;
};

// An argument's name in messages. It is only put together on failure.
struct Name {
  const char* text;
  const char* prefix = "";
  Name(const char* text, const char* prefix = "") : text(text), prefix(prefix) {}
  friend std::ostream& operator<<(std::ostream& out, Name name) {
    return out << name.prefix << name.text;
  }
};

// Forward results: the output, the final states, then what is saved, if anything.
// Backward results: the gradients of the input and of the weights given, if wanted, then of the
// states given. Results appear in the order in which they are asked for.
class SequenceCall {
 public:
  SequenceCall(const SequenceArguments& arguments, bool saves, const BackwardArguments* backward);

  const SequenceArguments& arguments;
  const bool saves;
  const BackwardArguments* const backward;

  const Batch& batch() const { return batch_; }
  int64_t input_size() const { return input_size_; }
  ScalarType arithmetic() const { return arithmetic_; }

  void expect_counts(size_t weights, size_t states) const;

  // Size `dim` of a required matrix, checked to lie in [1, kMaxWidth].
  int64_t matrix_size(const OptionalTensor& matrix, Name name, int dim) const;

  // Checks a float tensor against its shape, which `meaning` spells out. Null for an absent one.
  template <class T>
  const T* values(const OptionalTensor& tensor, Name name, Shape shape, const char* meaning) {
    return tensor ? read<T>(keep(as_contiguous(widened(*tensor, name, shape, meaning)))) : nullptr;
  }

  template <class T>
  Steps<const T> input() {
    return steps_of<const T>(as_dtype(arguments.input, arithmetic_));
  }

  Steps<const bool> reset();

  template <class T>
  Steps<const T> output_gradient(int64_t width) {
    const OptionalTensor& grad = backward->grads[0];
    if (!grad) return {};
    return steps_of<const T>(
        widened(*grad, "the output's gradient", sequence_shape(width).view(), "like the output"));
  }

  template <class T>
  T* result(Shape shape) {
    return write<T>(results_.emplace_back(empty(shape, arithmetic_)));
  }

  // A result in the input's form, with `width` features.
  template <class T>
  Steps<T> sequence_result(int64_t width) {
    result<T>(sequence_shape(width).view());
    return steps_of<T>(results_.back());
  }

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
    Shape view() const { return {sizes, rank}; }
  };

  SequenceShape sequence_shape(int64_t width) const;
  void describe_dense();
  void describe_jagged();
  void describe_packed();
  void take_lengths();

  const int64_t* on_device(const Tensor& indices, const char* name);
  Tensor widened(const Tensor& tensor, Name name, Shape shape, const char* meaning) const;
  const Tensor& checked_saved(Shape shape);
  const Tensor& keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  template <class T>
  Steps<T> steps_of(const Tensor& tensor) {
    const bool has_features = tensor.dim() == arguments.input.dim();
    const Tensor& rows =
        keep(has_features && tensor.strides().back() != 1 ? as_contiguous(tensor) : tensor);
    T* data = const_cast<T*>(read<T>(rows));
    const Shape strides = rows.strides();
    if (!batch_.dense()) return {data, strides[0], strides[0]};
    return {data, strides[!arguments.batch_first], strides[arguments.batch_first]};
  }

  std::shared_ptr<void> device_;
  ScalarType dtype_, arithmetic_;
  int64_t input_size_ = 0;
  Batch batch_;
  Tensors kept_, results_;
  OptionalTensor saved_;
};

// Activations cross the schema as (kind, alpha, beta) triples; none means the op's defaults.
using ActivationList = std::optional<std::vector<double>>;

void check_activation_count(const ActivationList& list, size_t count);
void check_limit(double limit, const char* name);

template <class T>
Activation<T> activation_at(const ActivationList& list, size_t index, Kind usual, double limit) {
  if (!list) return {usual, 0, 0, T(limit)};
  const double* triple = list->data() + 3 * index;
  TE_CHECK(triple[0] >= 0 && triple[0] < int(Kind::kCount) && triple[0] == int(triple[0]),
           "activations holds the unknown kind ", triple[0]);
  return {Kind(int(triple[0])), T(triple[1]), T(triple[2]), T(limit)};
}

}  // namespace torch_ext
