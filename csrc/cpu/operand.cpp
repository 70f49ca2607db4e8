#include "cpu/operand.h"

#include <algorithm>

#include "cpu/narrow.h"

namespace torch_ext::cpu {
namespace {

// read(row, at) gives a vector of that row's words.
template <class T, class Stored, class Read>
TE_INLINE void transpose_words(const Stored* weight, int rows, int64_t stride, int64_t words, T* to,
                               const Read& read) {
  each_vector<T>({0, words}, [&](auto at) TE_LAMBDA {
    Vec<T> square[kLanes<T>];
    TE_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      square[i] = i < rows ? read(weight + i * stride, at) : Vec<T>{};
    }
    transpose<T>(square);
    TE_UNROLL for (int k = 0; k < kLanes<T>; ++k) {
      if (k < at.count) store(to + (at.index + k) * kLanes<T>, square[k]);
    }
  });
}

}  // namespace

template <class T>
Operand<T>::Operand(Precision precision, const void* weight, int64_t first_row,
                    const Columns& columns, int64_t depth, int64_t stride)
    : format(operand_format<T>(precision)),
      depth(depth),
      row_stride(stride ? stride : depth),
      step(precision.packed ? kPackedRows : 0) {
  const T* matrix = static_cast<const T*>(weight);
  const int64_t lines = packed_lines(format, depth), units = columns.units.size();
  if (matrix && precision.column_scales) {
    if (matrix[0] != 0) column_scales = matrix;
    matrix += lines * kPackedRows;
  }
  if (matrix && !step) {
    if (precision.half_matrices) stored_ = precision.matrices();
    weight_ = static_cast<const char*>(weight) + first_row * row_stride * bytes_of(stored_);
  }
  if (units == 0) return;
  const auto strip_at = [&](int64_t row, LaneRange<T> lanes) TE_LAMBDA {
    const int64_t within = row & (kPackedRows - 1);
    const T* data = step ? matrix + (row - within) * lines + within : nullptr;
    return Strip<T>{data, row - first_row, lanes};
  };
  strips.resize(columns.blocks * (ceil_div(units, kLanes<T>) + precision.packed));
  Strip<T>* strip = strips.data();
  for (int block = 0; block < columns.blocks; ++block) {
    const int64_t begin = first_row + block * columns.block + columns.units.begin;
    const int64_t end = begin + units;
    // A matrix that comes packed has its own bounds between strips.
    int64_t row = step ? begin & -kLanes<T> : begin;
    if (row < begin) {
      *strip++ = strip_at(row, {int(begin - row), int(lesser(kLanes<T>, end - row))});
      row += kLanes<T>;
    }
    for (; row + kLanes<T> <= end; row += kLanes<T>, ++whole_strips) {
      *strip++ = strip_at(row, {0, kLanes<T>});
    }
    if (row < end) *strip++ = strip_at(row, {0, int(end - row)});
  }
  strips.resize(strip - strips.data());
  if (whole_strips < count()) put_whole_strips_first();
}

template <class T>
void Operand<T>::put_whole_strips_first() {
  const auto is_whole = [](const Strip<T>& strip) { return strip.lanes.whole(); };
  whole_strips = std::partition(strips.begin(), strips.end(), is_whole) - strips.begin();
}

template <class T>
void Operand<T>::keep_columns(Range columns) {
  const auto is_others = [&](const Strip<T>& strip) {
    return strip.column < columns.begin || strip.column >= columns.end;
  };
  strips.erase(std::remove_if(strips.begin(), strips.end(), is_others), strips.end());
  put_whole_strips_first();
}

template <class T>
void Operand<T>::join(Operand& other, int64_t shift) {
  for (Strip<T>& strip : other.strips) strip.column += shift;
  strips.insert(strips.end(), other.strips.begin(), other.strips.end());
  other.strips.clear();
  put_whole_strips_first();
}

template <class T>
Operand<T> Operand<T>::rows_in_place(const void* weight, int64_t depth, int64_t width,
                                     Range units) {
  Operand operand(kFormatOf<T>, {1, width, units}, depth);
  operand.step = width;
  operand.scattered = true;
  for (Strip<T>& strip : operand.strips) {
    const int beyond = greater(0, strip.column + kLanes<T> - width);  // tiles load whole vectors
    const int64_t column = strip.column - beyond;
    strip = {static_cast<const T*>(weight) + column, column, {beyond, strip.lanes.end + beyond}};
  }
  return operand;
}

template <class T>
void Operand<T>::give_room(T* memory) {
  step = kLanes<T>;
  const int64_t size = strip_size(words());
  for (int64_t s = 0; s < count(); ++s) strips[s].data = memory + s * size;
}

template <class T>
void Operand<T>::pack_strip(const Strip<T>& strip, Range values, T* to) const {
  with_row(strip.column, [&](const auto* first) TE_LAMBDA {
    const auto* from = first + values.begin;
    if constexpr (kMayHaveBfloat16Dot && sizeof(T) == 4) {
      if (format == Format::kBFloat16) {
        return transpose_words(from, strip.lanes.end, row_stride, ceil_div(values.size(), 2), to,
                               [&](const auto* row, auto at) TE_LAMBDA {
                                 return bfloat16_words(row, 2 * at.index, values.size());
                               });
      }
    }
    transpose_words(from, strip.lanes.end, row_stride, values.size(), to,
                    [](const auto* row, auto at)
                        TE_LAMBDA { return load_first(row + at.index, at.count); });
  });
}

template <class T>
void Operand<T>::pack(Range some_strips) const {
  for (int64_t s = some_strips.begin; s < some_strips.end; ++s) {
    pack_strip(strips[s], {0, depth}, const_cast<T*>(strips[s].data));
  }
}

template <class T>
template <class Stored>
void Operand<T>::pack_some_rows(Range some_strips, int64_t first, int count,
                                const Stored* const* rows) const {
  for (int64_t s = some_strips.begin; s < some_strips.end; ++s) {
    const Strip<T> strip = strips[s];
    const auto read = [&](int k)
                          TE_LAMBDA { return load_first(rows[k] + strip.column, strip.lanes.end); };
    T* to = const_cast<T*>(strip.data);
    if constexpr (kMayHaveBfloat16Dot && sizeof(T) == 4) {
      if (format == Format::kBFloat16) {
        for (int k = 0; k < count; k += 2) {
          const Floats words = pairs(read(k), k + 1 < count ? read(k + 1) : Floats{});
          store(to + (first + k) / 2 * kLanes<T>, words);
        }
        continue;
      }
    }
    for (int k = 0; k < count; ++k) store(to + (first + k) * kLanes<T>, read(k));
  }
}

template class Operand<float>;
template class Operand<double>;

#define TE_INSTANTIATE(T, Stored) \
  template void Operand<T>::pack_some_rows(Range, int64_t, int, const Stored* const*) const;
TE_INSTANTIATE(float, float)
TE_INSTANTIATE(float, Bfloat16)
TE_INSTANTIATE(float, Float16)
TE_INSTANTIATE(double, double)
#undef TE_INSTANTIATE

}  // namespace torch_ext::cpu
