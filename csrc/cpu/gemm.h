// Single-threaded matrix products: C = A B, where the rows of A and of C may lie anywhere.
#pragma once

#include "cpu/operand.h"

namespace torch_ext::cpu {

// Callers hand over at most this many rows at once, so that they stay in cache.
constexpr int kRowBlock = 128;

// Packing costs as much as this many rows multiplied in place.
constexpr int kRowsWorthPacking = 6;

// The same for a weight whose rows run along the columns, which the tiles can read as it is.
constexpr int kRowsInPlace = 32;

template <class T>
struct RowList {
  T* const* rows;
  int64_t offset = 0;  // added to every row
};

// Memory that the caller reads next. A product has bandwidth to spare for prefetching it.
template <class T>
struct Upcoming {
  const T* data = nullptr;
  int64_t size = 0;
};

template <class T>
struct GemmOptions {
  bool accumulate = false;
  // The rows of A are lanes of the strips of an operand in B's format.
  bool packed_rows = false;
  Upcoming<T> upcoming = {};
};

// A is rounded to B's format; int8 gives each row its own scale. Sums are float32 or int32.
template <class T>
void multiply(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c,
              GemmOptions<T> options);

}  // namespace torch_ext::cpu
