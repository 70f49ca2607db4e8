// The layout of a frozen layer's matrices, which is the same for every instruction set.
//
// weight[row][depth] lies as 32-bit words [row / 16][line][row % 16], padded with zeros. A line
// holds one word of depth. int8 has two more lines: each row's scale, as a float, and the sum of
// its values. One more group of rows comes before an int8 matrix, and starts with a float for each
// column, by which the other operand is multiplied before it is rounded. Zeros there stand for
// ones. torch_ext/frozen/_packing.py writes this.
#pragma once

#include "core/precision.h"

namespace torch_ext {

constexpr int kPackedRows = 16;
constexpr int64_t kMaxInt8Depth = 1 << 16;  // keeps 128 times a row's sum in 32 bits

constexpr int values_per_word(Format format) {
  return format == Format::kInt8 ? 4 : format == Format::kBFloat16 ? 2 : 1;
}

// Without a division by a variable, which is slow beside a short product.
inline int64_t words_of(Format format, int64_t depth) {
  return (depth + values_per_word(format) - 1) >> values_per_word(format) / 2;
}

inline int64_t packed_lines(Format format, int64_t depth) {
  return words_of(format, depth) + (format == Format::kInt8 ? 2 : 0);
}

}  // namespace torch_ext
