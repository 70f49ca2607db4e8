#include "cpu/linear.h"

#include "core/linear.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

int threads_for_product(Format format, int64_t rows, int64_t columns, int64_t depth) {
  return threads_for(double(rows) * columns * depth / values_per_word(format), kMultiplyAddGrain);
}

template <class T>
void multiply_rows(int64_t rows, const RowMatrix<const T>& in, const Operand<T>& operand,
                   const RowMatrix<T>& out, bool accumulate) {
  const int threads = threads_for_product(operand.format, rows, in.width, out.width);
  parallel_ranges(rows, threads, [&](Range range) {
    const T* a[kRowBlock];
    T* c[kRowBlock];
    for (int64_t first = range.begin; first < range.end; first += kRowBlock) {
      const int count = lesser(kRowBlock, range.end - first);
      for (int i = 0; i < count; ++i) {
        a[i] = in.row(first + i);
        c[i] = out.row(first + i);
      }
      multiply<T>(count, {a}, operand, {c}, {accumulate});
    }
  });
}

// pack(strips) fills some of the operand's strips.
template <class T, class Pack>
void pack_and_multiply(int64_t rows, const RowMatrix<const T>& in, Operand<T>& operand,
                       const RowMatrix<T>& out, bool accumulate, const Pack& pack) {
  const Scratch<T> packed(operand.packed_size());
  operand.give_room(packed.data());
  parallel_ranges(operand.count(), threads_for(operand.packed_size() * sizeof(T), kByteGrain),
                  pack);
  multiply_rows(rows, in, operand, out, accumulate);
}

// Few rows: threads share the columns, so that each reads only a part of the weight.
template <class T>
void apply_transposed_in_place(int rows, const RowMatrix<const T>& d_out, const T* weight,
                               const RowMatrix<T>& d_in, bool accumulate) {
  const T* a[kRowsInPlace];
  T* c[kRowsInPlace];
  for (int i = 0; i < rows; ++i) {
    a[i] = d_out.row(i);
    c[i] = d_in.row(i);
  }
  const int threads = threads_for_product(kFormatOf<T>, rows + 2, d_in.width, d_out.width);
  parallel(threads, [&](int64_t part) {
    const Range units = split(d_in.width, part, threads, kLine<T>);
    multiply<T>(rows, {a}, Operand<T>::rows_in_place(weight, d_out.width, d_in.width, units), {c},
                {accumulate});
  });
}

}  // namespace

template <class T>
void add_weight_gradient(Format format, Range rows, Range units, const RowMatrix<const T>& d_out,
                         const RowMatrix<const T>& in, T* d_weight, bool accumulate) {
  constexpr int64_t kWords = 256;
  const int64_t steps = lesser(rows.size(), kWords * values_per_word(format));
  Operand<T> packed_in(format, Columns(in.width), steps);
  const int64_t block_size = kRowBlock / kLanes<T> * Operand<T>::strip_size(packed_in.words());
  const Scratch<T> scratch(block_size + packed_in.packed_size());
  packed_in.give_room(scratch.data() + block_size);
  const T* d_out_rows[2 * kWords];
  const T* a[kRowBlock];
  T* c[kRowBlock];
  for (int64_t step = rows.begin; step < rows.end; step += steps, accumulate = true) {
    const int64_t depth = packed_in.depth = lesser(steps, rows.end - step);
    for (int64_t k = 0; k < depth; ++k) d_out_rows[k] = d_out.row(step + k);
    packed_in.pack_rows({0, packed_in.count()}, [&](int64_t k) { return in.row(step + k); });
    for (int64_t unit = units.begin; unit < units.end; unit += kRowBlock) {
      const int count = lesser(kRowBlock, units.end - unit);
      Operand<T> block(format, Columns(count), depth);
      block.give_room(scratch.data());
      block.pack_rows({0, block.count()}, [&](int64_t k) { return d_out_rows[k] + unit; });
      for (int i = 0; i < count; ++i) {
        a[i] = block.strips[i / kLanes<T>].data + i % kLanes<T>;
        c[i] = d_weight + (unit + i) * in.width;
      }
      // With few steps the time goes to the stores, which are fastest along a few rows.
      const int at_once = depth <= 16 ? 4 : count;
      for (int i = 0; i < count; i += at_once) {
        multiply<T>(lesser(at_once, count - i), {a + i}, packed_in, {c + i},
                    {accumulate, /*packed_rows=*/true});
      }
    }
  }
}

template <class T>
void apply_weight(Precision precision, int64_t rows, const RowMatrix<const T>& in, const T* weight,
                  const RowMatrix<T>& out) {
  Operand<T> operand(precision, weight, 0, Columns(out.width), in.width);
  if (precision.packed || rows <= kRowBlock) return multiply_rows(rows, in, operand, out, false);
  pack_and_multiply(rows, in, operand, out, false, [&](Range strips) { operand.pack(strips); });
}

template <class T>
void apply_transposed(Precision precision, int64_t rows, const RowMatrix<const T>& d_out,
                      const T* weight, const RowMatrix<T>& d_in, bool accumulate) {
  if (rows <= kRowsInPlace && d_in.width >= kLanes<T>) {
    return apply_transposed_in_place(rows, d_out, weight, d_in, accumulate);
  }
  Operand<T> operand(operand_format<T>(precision), Columns(d_in.width), d_out.width);
  pack_and_multiply(rows, d_out, operand, d_in, accumulate, [&](Range strips) {
    operand.pack_rows(strips, [&](int64_t k) { return weight + k * d_in.width; });
  });
}

template <class T>
void weight_gradient(Precision precision, int64_t rows, const RowMatrix<const T>& d_out,
                     const RowMatrix<const T>& in, T* d_weight, bool accumulate) {
  const int64_t size = d_out.width * in.width;
  if (rows == 0) return zero(d_weight, {0, accumulate ? 0 : size});
  const Format format = operand_format<T>(precision);
  const int threads = threads_for_product(format, rows, d_out.width, in.width);
  // Threads that split the units all read every input; ones that split the steps each need a copy
  // of the gradient. The second is better while those copies are small.
  if (size * threads * 8 <= rows * (d_out.width + in.width)) {
    parallel_sum<T>(rows, threads, size, d_weight, accumulate, [&](Range range, T* sums) {
      add_weight_gradient(format, range, {0, d_out.width}, d_out, in, sums, true);
    });
  } else {
    parallel(threads, [&](int64_t part) {
      const Range units = split(d_out.width, part, threads, kLanes<T>);
      if (units.size() == 0) return;
      add_weight_gradient(format, {0, rows}, units, d_out, in, d_weight, accumulate);
    });
  }
}

#define TE_INSTANTIATE(T)                                                                 \
  template void apply_weight(Precision, int64_t, const RowMatrix<const T>&, const T*,     \
                             const RowMatrix<T>&);                                        \
  template void apply_transposed(Precision, int64_t, const RowMatrix<const T>&, const T*, \
                                 const RowMatrix<T>&, bool);                              \
  template void add_weight_gradient(Format, Range, Range, const RowMatrix<const T>&,      \
                                    const RowMatrix<const T>&, T*, bool);                 \
  template void weight_gradient(Precision, int64_t, const RowMatrix<const T>&,            \
                                const RowMatrix<const T>&, T*, bool);
TE_INSTANTIATE(float)
TE_INSTANTIATE(double)
#undef TE_INSTANTIATE

}  // namespace torch_ext::cpu

void torch_ext::backend::run_linear(const PackedLinear& call) {
  using namespace cpu;
  const int threads = threads_for_product(call.precision.operand, call.rows + 2, call.out_features,
                                          call.in_features);
  // With few rows the time goes to reading the weight, so each thread takes a part of that.
  const bool by_columns = call.rows < threads * kRowsInPlace && call.rows < call.out_features;
  parallel(threads, [&](int64_t part) {
    Range rows{0, call.rows}, units{0, call.out_features};
    if (by_columns) units = split(units.end, part, threads, kLine<float>);
    if (!by_columns) rows = split(rows.end, part, threads);
    const Operand<float> weight(call.precision, call.weight, 0, {1, call.out_features, units},
                                call.in_features);
    const float* a[kRowBlock];
    float* c[kRowBlock];
    for (int64_t first = rows.begin; first < rows.end; first += kRowBlock) {
      const int count = lesser(kRowBlock, rows.end - first);
      for (int i = 0; i < count; ++i) {
        a[i] = call.input + (first + i) * call.in_features;
        c[i] = call.output + (first + i) * call.out_features;
        if (call.bias) copy_or_zero(c[i], call.bias, units);
      }
      multiply<float>(count, {a}, weight, {c}, {call.bias != nullptr});
    }
  });
}
