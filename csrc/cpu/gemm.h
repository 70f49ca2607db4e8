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

  // The next `count` values, or null once none are left.
  const T* take(int64_t count) {
    if (size == 0) return nullptr;
    count = lesser(count, size);
    size -= count;
    return std::exchange(data, data + count);
  }
};

template <class T>
struct GemmOptions {
  bool accumulate = false;
  // If not zero, A is in B's format already, and each row has its words this far apart. Narrow rows
  // are then the lanes of some strips, in order, and more than four start at a strip's first lane.
  int64_t word_step = 0;
  Upcoming<T> upcoming = {};
  // Reads B from its end, which changes no result. If a time loop does so on every other step, each
  // product starts with the part of B that the last one left in cache.
  bool backwards = false;
};

// Roughly what each row of a product pays for a vector of B.
double cycles_per_vector(Format format, int64_t rows, int64_t depth, int64_t strips);

// A is rounded to B's format; int8 gives each row its own scale. Sums are float32 or int32.
template <class T>
void multiply(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c,
              GemmOptions<T> options);

}  // namespace torch_ext::cpu
