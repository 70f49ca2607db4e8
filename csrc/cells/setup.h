// What a cell configures itself from: the shapes of one direction's weights, and the op's options.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "core/activation.h"
#include "core/plan.h"

namespace torch_ext {

// Keeps every offset within a record in 32 bits.
constexpr int64_t kMaxWidth = 1 << 24;

// Every cell's weights start with these. It numbers its others from kCommonSlots on.
enum CommonSlot : int { kInputWeight, kRecurrentWeight, kInputBias, kRecurrentBias, kCommonSlots };

// Activations cross the schema as (kind, alpha, beta) triples; none means the op's defaults.
using ActivationList = std::optional<std::vector<double>>;

// Kernels flush subnormal numbers, and zero would mean no limit, or a division by zero.
template <class T>
T stays_positive(double value) {
  return value > 0 ? std::max(T(value), std::numeric_limits<T>::min()) : T(value);
}

template <class T>
T checked_limit(double limit, const char* name) {
  TE_CHECK(limit >= 0, name, " must be positive, or zero for none, got ", limit);
  return stays_positive<T>(limit);
}

inline void check_activation_count(const ActivationList& list, size_t count) {
  TE_CHECK(!list || list->size() == 3 * count, "activations must hold ", count,
           " triples of kind, alpha and beta, got ", list->size(), " numbers");
}

template <class T>
Activation<T> activation_at(const ActivationList& list, size_t index, Kind usual, T limit = 0) {
  if (!list) return {usual, 0, 0, limit};
  const double* triple = list->data() + 3 * index;
  TE_CHECK(triple[0] >= 0 && triple[0] < int(Kind::kCount) && triple[0] == int(triple[0]),
           "activations holds the unknown kind ", triple[0]);
  return {Kind(int(triple[0])), stays_positive<T>(triple[1]), T(triple[2]), limit};
}

// Size `dim` of a required matrix.
inline int matrix_size(const std::optional<Sizes>& matrix, Name name, int dim) {
  TE_CHECK(matrix, name, " must be a tensor, got None");
  TE_CHECK(matrix->rank == 2 && matrix->data[dim] >= 1 && matrix->data[dim] <= kMaxWidth, name,
           " must be a matrix with 1 to ", kMaxWidth, dim ? " columns" : " rows", ", got shape ",
           *matrix);
  return matrix->data[dim];
}

inline void check_shape(Sizes given, Name name, Sizes expected, const char* meaning) {
  TE_CHECK(
      std::equal(given.data, given.data + given.rank, expected.data, expected.data + expected.rank),
      name, " must have shape ", expected, " (", meaning, "), got ", given);
}

class Setup {
 public:
  struct Declared {
    int slot;
    Name name;
  };

  Setup(int input_size, int direction, int directions, const char* prefix)
      : direction_(direction), directions_(directions), prefix_(prefix) {
    plan.input_size = input_size;
  }

  std::optional<Sizes> shapes[kMaxSlots];   // of the weights that were given
  Plan plan;                                // for the cell to fill in
  FixedList<Declared, kMaxSlots> declared;  // the given weights that the cell has accepted

  bool has(int slot) const { return shapes[slot].has_value(); }
  Name named(const char* text) const { return {text, prefix_}; }
  int size(int slot, Name name, int dim) const { return matrix_size(shapes[slot], name, dim); }

  // These two accept a weight if it was given. `meaning` spells its shape out.
  void matrix(int slot, const char* name, int64_t rows, int64_t columns, const char* meaning) {
    const int64_t sizes[] = {rows, columns};
    if (has(slot)) accept(slot, name, {sizes, 2}, meaning);
  }

  void vector(int slot, const char* name, int blocks, int block, const char* meaning) {
    if (!has(slot)) return;
    const int64_t size = int64_t(blocks) * block;
    accept(slot, name, {&size, 1}, meaning);
    plan.vectors[slot] = {blocks, block};
  }

  // Sets `function` to this direction's at `index`, of the `count` that each direction has.
  template <class T, Kind kUsual>
  void choose(Usually<T, kUsual>& function, const ActivationList& list, int index, int count,
              double clip = 0) const {
    check_activation_count(list, count * directions_);
    function =
        activation_at(list, direction_ * count + index, kUsual, checked_limit<T>(clip, "clip"));
  }

 private:
  void accept(int slot, const char* name, Sizes expected, const char* meaning) {
    check_shape(*shapes[slot], named(name), expected, meaning);
    declared.add({slot, named(name)});
  }

  int direction_, directions_;
  const char* prefix_;
};

}  // namespace torch_ext
