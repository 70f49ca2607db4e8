#include "cpu/linear.h"

#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

int threads_for_product(int64_t rows, int64_t columns, int64_t depth) {
  return threads_for(double(rows) * columns * depth, kMultiplyAddGrain);
}

template <class T>
void multiply_rows(int64_t rows, const Tall<const T>& in, const Operand<T>& operand,
                   const Tall<T>& out, bool accumulate) {
  parallel_ranges(rows, threads_for_product(rows, in.width, out.width), [&](Range range) {
    const T* a[kRowBlock];
    T* c[kRowBlock];
    for (int64_t first = range.begin; first < range.end; first += kRowBlock) {
      const int count = lesser(kRowBlock, range.end - first);
      for (int i = 0; i < count; ++i) {
        a[i] = in.row(first + i);
        c[i] = out.row(first + i);
      }
      multiply<T>(count, {a}, operand, {c}, accumulate);
    }
  });
}

template <class T, class Pack>
void pack_and_multiply(int64_t rows, const Tall<const T>& in, const Tall<T>& out, bool accumulate,
                       const Pack& pack) {
  const Columns<T> columns(out.width);
  const int64_t size = columns.packed_size(in.width);
  const runtime::Buffer<T> packed(size);
  parallel_ranges(columns.strips(), threads_for(size * sizeof(T), kByteGrain),
                  [&](Range strips) { pack(packed.data(), columns, strips); });
  multiply_rows(rows, in, {columns, in.width, packed.data(), true}, out, accumulate);
}

// Rows `units` of d_weight (+)= the product over the steps in `rows`.
template <class T>
void add_weight_gradient(Range rows, Range units, const Tall<const T>& d_out,
                         const Tall<const T>& in, T* d_weight, bool accumulate) {
  constexpr int64_t kSteps = 256;
  const Columns<T> in_columns(in.width);
  const runtime::Buffer<T> scratch(in_columns.packed_size(kSteps) + kRowBlock * kSteps);
  T* const packed_d_out = scratch.data();
  T* const packed_in = packed_d_out + kRowBlock * kSteps;
  const T* d_out_rows[kSteps];
  const T* a[kRowBlock];
  T* c[kRowBlock];
  for (int64_t step = rows.begin; step < rows.end; step += kSteps, accumulate = true) {
    const int64_t depth = lesser(kSteps, rows.end - step);
    for (int64_t k = 0; k < depth; ++k) d_out_rows[k] = d_out.row(step + k);
    pack_rows(packed_in, in_columns, {0, in_columns.strips()}, depth,
              [&](int64_t k) { return in.row(step + k); });
    for (int64_t unit = units.begin; unit < units.end; unit += kRowBlock) {
      const int count = lesser(kRowBlock, units.end - unit);
      const Columns<T> block(count);
      pack_rows(packed_d_out, block, {0, block.strips()}, depth,
                [&](int64_t k) { return d_out_rows[k] + unit; });
      for (int i = 0; i < count; ++i) {
        a[i] = packed_d_out + i / kLanes<T> * depth * kLanes<T> + i % kLanes<T>;
        c[i] = d_weight + (unit + i) * in.width;
      }
      multiply<T>(count, {a}, {in_columns, depth, packed_in, true}, {c}, accumulate, kLanes<T>);
    }
  }
}

}  // namespace

template <class T>
void apply_weight(int64_t rows, const Tall<const T>& in, const T* weight, const Tall<T>& out) {
  if (rows < kRowsWorthPacking) {
    return multiply_rows(rows, in, {Columns<T>(out.width), in.width, weight}, out, false);
  }
  pack_and_multiply(rows, in, out, false, [&](T* packed, const Columns<T>& columns, Range strips) {
    pack_transposed(packed, columns, strips, weight, in.width);
  });
}

template <class T>
void apply_transposed(int64_t rows, const Tall<const T>& d_out, const T* weight,
                      const Tall<T>& d_in, bool accumulate) {
  pack_and_multiply(rows, d_out, d_in, accumulate,
                    [&](T* packed, const Columns<T>& columns, Range strips) {
                      pack_rows(packed, columns, strips, d_out.width,
                                [&](int64_t k) { return weight + k * d_in.width; });
                    });
}

template <class T>
void weight_gradient(int64_t rows, const Tall<const T>& d_out, const Tall<const T>& in, T* d_weight,
                     bool accumulate) {
  const int64_t size = d_out.width * in.width;
  if (rows == 0) return zero(d_weight, {0, accumulate ? 0 : size});
  const int threads = threads_for_product(rows, d_out.width, in.width);
  // Threads that split the units all read every input; ones that split the steps each need a copy
  // of the gradient. The second is better while those copies are small.
  if (size * threads * 8 <= rows * (d_out.width + in.width)) {
    parallel_sum<T>(rows, threads, size, d_weight, accumulate, [&](Range range, T* sums) {
      add_weight_gradient(range, {0, d_out.width}, d_out, in, sums, true);
    });
  } else {
    parallel(threads, [&](int64_t part) {
      const Range units = split(d_out.width, part, threads, kLanes<T>);
      if (units.size() > 0) add_weight_gradient({0, rows}, units, d_out, in, d_weight, accumulate);
    });
  }
}

#define TE_INSTANTIATE(T)                                                                        \
  template void apply_weight(int64_t, const Tall<const T>&, const T*, const Tall<T>&);           \
  template void apply_transposed(int64_t, const Tall<const T>&, const T*, const Tall<T>&, bool); \
  template void weight_gradient(int64_t, const Tall<const T>&, const Tall<const T>&, T*, bool);
TE_INSTANTIATE(float)
TE_INSTANTIATE(double)

}  // namespace torch_ext::cpu
