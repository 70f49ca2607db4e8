// The right operand B of a product: a weight, or some of its rows, as the tiles read it.
#pragma once

#include <vector>

#include "core/packed.h"
#include "cpu/halves.h"
#include "cpu/processor.h"

namespace torch_ext::cpu {

// What a call's products take. Rounding to bfloat16 is worth it only with fast instructions.
template <class T>
Format operand_format(Precision precision) {
  const bool rounds =
      precision.operand == Format::kBFloat16 && (kFeatures.fast_bfloat16_dot || may_use_amx());
  return precision.packed || rounds ? precision.operand : kFormatOf<T>;
}

// The columns of a product that one caller computes: the same units in each of several blocks.
struct Columns {
  int blocks;
  int64_t block;
  Range units;

  explicit Columns(int64_t count) : blocks(1), block(count), units{0, count} {}
  Columns(int blocks, int64_t block, Range units) : blocks(blocks), block(block), units(units) {
    if (units.size() == block) *this = Columns(blocks * block);
  }
};

// One vector's worth of columns.
template <class T>
struct Strip {
  const T* data;
  int64_t column;      // of lane 0
  LaneRange<T> lanes;  // those that are wanted
};

// It says where its strips lie and owns none of them, so it serves for as long as they last: one
// product, one call, or the life of a frozen layer.
template <class T>
class Operand {
 public:
  Format format = kFormatOf<T>;
  int64_t depth = 0;
  int64_t row_stride = 0;  // of the constructor's weight
  int step = 0;  // from one word of depth to the next; zero while the weight is not packed
  bool scattered = false;            // whether those words lie far apart
  const T* column_scales = nullptr;  // of a packed int8 weight, along the depth; null if all are 1
  std::vector<Strip<T>> strips;
  int64_t whole_strips = 0;  // these come first, since one partial strip slows a whole panel

  Operand() = default;

  // The rows of weight[row][depth] from `first_row` on are the columns. Unless it comes packed or
  // is given room, each product packs it a panel at a time, or reads it in place for a few rows.
  Operand(Precision precision, const void* weight, int64_t first_row, const Columns& columns,
          int64_t depth, int64_t row_stride = 0);

  // For pack_rows.
  Operand(Format format, const Columns& columns, int64_t depth)
      : Operand({kFormatOf<T>, format}, nullptr, 0, columns, depth) {}

  static bool can_stay_in_place(Precision precision, int64_t width) {
    return width >= kLanes<T> && !precision.half_matrices;
  }

  // Some units of a weight[depth][width] that can stay in place, read where they lie.
  static Operand rows_in_place(const void* weight, int64_t depth, int64_t width, Range units);

  // Drops the strips that start outside these.
  void keep_columns(Range columns);

  // Takes over other rows of the same packed weight, whose columns start `shift` after its own.
  void join(Operand& other, int64_t shift);

  int64_t words() const { return words_of(format, depth); }
  int64_t count() const { return strips.size(); }
  int64_t packed_size() const { return count() * strip_size(words()); }

  // The odd number of cache lines keeps neighbouring strips out of each other's cache sets.
  static int64_t strip_size(int64_t words) {
    return (ceil_div(words * kLanes<T>, kLine<T>) | 1) * kLine<T>;
  }

  // Moves the strips to `memory`, of packed_size(). One of the next two must then fill them.
  void give_room(T* memory);

  // From the constructor's weight.
  void pack(Range some_strips) const;

  // From row(k)[column], which is a T or a half type.
  template <class Row>
  void pack_rows(Range some_strips, const Row& row) const {
    constexpr int64_t kRowsAtOnce = 16;  // reads stay sequential and writes fill whole cache lines
    for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
      const std::remove_pointer_t<decltype(row(0))>* rows[kRowsAtOnce];
      const int count = lesser(kRowsAtOnce, depth - first);
      for (int k = 0; k < count; ++k) rows[k] = row(first + k);
      pack_some_rows(some_strips, first, count, rows);
    }
  }

  // From all of a weight[depth][width].
  void pack_matrix(Range some_strips, Format stored, const void* weight, int64_t width) const {
    with_type<T>(stored, weight, [&](const auto* values) {
      pack_rows(some_strips, [&](int64_t k) { return values + k * width; });
    });
  }

  // Calls body(the row of the constructor's weight that is this column), in its stored type.
  template <class Body>
  TE_INLINE void with_row(int64_t column, const Body& body) const {
    with_type<T>(stored_, weight_,
                 [&](const auto* first) TE_LAMBDA { body(first + column * row_stride); });
  }

  // Packs the `values` of the depth of one of the weight's strips, to wherever the caller likes.
  void pack_strip(const Strip<T>& strip, Range values, T* to) const;

 private:
  void put_whole_strips_first();

  template <class Stored>
  void pack_some_rows(Range some_strips, int64_t first, int count, const Stored* const* rows) const;

  const void* weight_ = nullptr;  // column 0
  Format stored_ = kFormatOf<T>;
};

}  // namespace torch_ext::cpu
