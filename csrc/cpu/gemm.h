// Single-threaded matrix products: C = A B, where the rows of A and of C may lie anywhere.
#pragma once

#include "cpu/simd.h"

namespace torch_ext::cpu {

// Callers hand over at most this many rows at once, so that they stay in cache.
constexpr int kRowBlock = 128;

template <class T>
struct RowList {
  T* const* rows;
  int64_t offset = 0;  // added to every row
};

// The columns of a product that one caller computes: the same units in each of several blocks.
// They are handled in strips, one vector wide.
template <class T>
class Columns {
 public:
  Columns() = default;
  explicit Columns(int64_t count) : Columns(1, count, {0, count}) {}
  Columns(int blocks, int64_t block, Range units)
      : block_(block), units_(units.size() == block ? Range{0, blocks * block} : units) {
    strips_per_block_ = ceil_div(units_.size(), kLanes<T>);
    strips_ = strips_per_block_ * (units.size() == block ? 1 : blocks);
  }

  int strips() const { return strips_; }
  int64_t packed_size(int64_t depth) const { return strips_ * depth * kLanes<T>; }

  At<T, false> strip(int index) const {
    const int block = index < strips_per_block_ ? 0 : index / strips_per_block_;
    const int64_t unit = units_.begin + int64_t(index - block * strips_per_block_) * kLanes<T>;
    return {block * block_ + unit, int(lesser(kLanes<T>, units_.end - unit))};
  }

 private:
  int64_t block_ = 0;
  Range units_;
  int strips_per_block_ = 0, strips_ = 0;
};

// B: either packed as [strip][depth][lane], or a weight read in place as [column][depth], which
// saves the packing when there are only a few rows to multiply.
template <class T>
struct Operand {
  Columns<T> columns;
  int64_t depth = 0;
  const T* data = nullptr;
  bool packed = false;
};

// Packing costs as much as this many rows multiplied in place.
constexpr int kRowsWorthPacking = 6;

// Packs B from weight[column][depth]. Both packers fill only the strips in `strips`.
template <class T>
void pack_transposed(T* packed, const Columns<T>& columns, Range strips, const T* weight,
                     int64_t depth);

// Packs B from row(k)[column].
template <class T, class Row>
void pack_rows(T* packed, const Columns<T>& columns, Range strips, int64_t depth, const Row& row) {
  constexpr int64_t kRowsAtOnce = 16;  // reads stay sequential and writes fill whole cache lines
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t count = lesser(kRowsAtOnce, depth - first);
    const T* rows[kRowsAtOnce];
    for (int64_t k = 0; k < count; ++k) rows[k] = row(first + k);
    for (int64_t s = strips.begin; s < strips.end; ++s) {
      const auto strip = columns.strip(s);
      T* to = packed + (s * depth + first) * kLanes<T>;
      for (int64_t k = 0; k < count; ++k) store(to + k * kLanes<T>, strip.load(rows[k]));
    }
  }
}

// Memory that the caller reads next. A product has bandwidth to spare for prefetching it.
template <class T>
struct Upcoming {
  const T* data = nullptr;
  int64_t size = 0;
};

// A's element (i, k) is a.rows[i][a.offset + k * a_step]; a step other than 1 needs a packed B.
template <class T>
void multiply(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c, bool accumulate,
              int64_t a_step = 1, Upcoming<T> upcoming = {});

}  // namespace torch_ext::cpu
