// All that a driver knows of a cell, apart from its equations.
//
// A cell names the values that each unit has in a step: its *fields*. The plan says which of them
// this configuration has, which matrix products fill them, and where they lie when they are in
// memory: in the step's *record*, which forward saves, and in backward's *gradient row*.
#pragma once

#include "core/common.h"
#include "core/summands.h"

namespace torch_ext {

// Room in a kernel's arguments. A cell that needs more raises them.
constexpr int kMaxFields = 24, kMaxSlots = 12, kMaxStates = 3, kMaxProducts = 3;
constexpr int kMaxScalars = 4, kMaxReductions = 10;
constexpr int kNone = -1;

using FieldSet = std::uint32_t;

TE_INLINE constexpr FieldSet field_range(int first, int count = 1) {
  return ((1u << count) - 1) << first;
}
TE_INLINE constexpr bool contains(FieldSet set, int member) { return set >> member & 1; }

// The fields `targets`, side by side, take rows [first_row, +width) of a weight times a vector.
struct Product {
  int weight, first_row;
  int source_field;  // kNone for the step's input
  FieldSet targets;
  bool recurrent;      // whether the source is h or a multiple of it, to which dropout applies
  int blocks, block;   // target fields, and units in each
  int depth;           // the source's width
  int source, target;  // offsets in the record

  TE_INLINE int width() const { return blocks * block; }
  TE_INLINE int64_t weight_offset() const { return int64_t(first_row) * depth; }
};

// d_weight[first, +count) is the sum over all steps of gradient[from...] * record[factor...].
struct Reduction {
  int weight, first, count, from;
  int factor;  // may be kNone
  int twin;    // a second weight with the same gradient, or kNone

  template <class T>
  TE_INLINE Summands<T> summands(const T* gradients, int64_t gradient_stride, const T* records,
                                 int64_t record_stride) const {
    return {gradients + from, gradient_stride, factor == kNone ? nullptr : records + factor,
            record_stride};
  }

  // Where the sums go. The first is null only when neither weight is present.
  template <class T>
  std::pair<T*, T*> destinations(void* const* d_weights) const {
    const auto place = [&](int slot) {
      return slot != kNone && d_weights[slot] ? static_cast<T*>(d_weights[slot]) + first : nullptr;
    };
    if (!place(weight)) return {place(twin), nullptr};
    return {place(weight), place(twin)};
  }
};

struct StatePart {
  int start, width;  // within all the states, which lie side by side
};

// A weight with one value per unit in each of its blocks.
struct VectorShape {
  int blocks, block;
};

struct Plan {
  int input_size = 0;
  int offset[kMaxFields] = {}, width[kMaxFields] = {};  // by field
  FieldSet recorded = 0, differentiated = 0;            // in the record; in the gradient row
  FieldSet summed = 0;                                  // the input products' targets
  int record_width = 0, gradient_width = 0;
  int sums_width = 0;   // the record starts with the input products' targets,
  int blank_width = 0;  // then has the stages' other targets, which start at zero,
  int scalars = kNone;  // may have numbers that belong to the whole row,
  int state = 0;        // and ends in the incoming states
  int state_size = 0, widest_state = 0;
  FixedList<StatePart, kMaxStates> states;          // the first is h
  FixedList<Product, kMaxProducts> inputs, stages;  // before the time loop; in it, starting from h
  FixedList<Reduction, kMaxReductions> reductions;
  VectorShape vectors[kMaxSlots] = {};  // by slot; no blocks for what is absent or a matrix

  int outputs = 1;  // how many of the states are results at every step
  bool zones_out = false;
  double zoneout[kMaxStates] = {};  // the share of its old value that a state keeps, without a mask

  TE_INLINE bool has(int slot) const { return vectors[slot].blocks > 0; }
  TE_INLINE bool needs_whole_rows() const { return scalars != kNone; }

  // A cell adds its fields in the order of these functions. Each takes `count` consecutive ones.

  // A product's target or source, which has a gradient at the same offset.
  void add_with_gradient(int first, int count, int units) {
    TE_CHECK(record_width == gradient_width,
             "internal error: the products' fields must come first");
    add_recorded(first, count, units);
    add_gradient(first, count, units);
  }

  void add_recorded(int first, int count, int units) {
    place(first, count, units, record_width, recorded);
  }

  // A gradient that a reduction sums, or that a later pass needs.
  void add_gradient(int first, int count, int units) {
    place(first, count, units, gradient_width, differentiated);
  }

  void add_scalars() {
    constexpr int kRoom = 16;  // keeps the state aligned
    scalars = std::exchange(record_width, record_width + kRoom);
  }

  void add_state(int field, int units) {
    if (states.size == 0) state = record_width;
    states.add({std::exchange(state_size, state_size + units), units});
    widest_state = greater(widest_state, units);
    add_recorded(field, 1, units);
  }

  // In what follows, the fields of a set that were not added are skipped.

  void add_input_product(int weight, int first_row, FieldSet targets) {
    inputs.add(product(weight, first_row, kNone, targets, false));
    summed |= inputs[inputs.size - 1].targets;
    sums_width += inputs[inputs.size - 1].width();
  }

  void add_stage(int weight, int first_row, int source, FieldSet targets, bool recurrent = true) {
    const Product stage = product(weight, first_row, source, targets, recurrent);
    stages.add(stage);
    blank_width = greater(blank_width, stage.target + stage.width() - sums_width);
  }

  // The gradient of a vector from its block `first_block` on.
  void add_reduction(int weight, int first_block, FieldSet from, int factor = kNone,
                     int twin = kNone) {
    from &= differentiated;
    const int first = __builtin_ctz(from), units = width[first];
    reductions.add({weight, first_block * units, __builtin_popcount(from) * units, offset[first],
                    factor == kNone ? kNone : offset[factor], twin});
  }

 private:
  void place(int first, int count, int units, int& row_width, FieldSet& row_fields) {
    TE_CHECK(first + count <= kMaxFields, "internal error: too many fields");
    row_fields |= field_range(first, count);
    for (int field = first; field < first + count; ++field, row_width += units) {
      offset[field] = row_width;
      width[field] = units;
    }
  }

  Product product(int weight, int first_row, int source, FieldSet targets, bool recurrent) const {
    targets &= recorded;
    const int first = __builtin_ctz(targets);
    Product result{weight, first_row, source, targets, recurrent, __builtin_popcount(targets)};
    result.block = width[first];
    result.depth = source == kNone ? input_size : width[source];
    result.source = source == kNone ? kNone : offset[source];
    result.target = offset[first];
    return result;
  }
};

}  // namespace torch_ext
