#include "cpu/linear.h"

#include "core/linear.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

template <class T>
void multiply_rows(Range rows, const RowMatrix<const T>& in, const Operand<T>& operand,
                   const RowMatrix<T>& out, bool accumulate) {
  const T* a[kRowBlock];
  T* c[kRowBlock];
  for (int64_t first = rows.begin; first < rows.end; first += kRowBlock) {
    const int count = lesser(kRowBlock, rows.end - first);
    for (int i = 0; i < count; ++i) {
      a[i] = in.row(first + i);
      c[i] = out.row(first + i);
    }
    multiply<T>(count, {a}, operand, {c}, {accumulate});
  }
}

// The distance between these rows if the tiles can read their columns where they lie, or else zero.
// They must be evenly spaced, and not share a few of the cache's sets.
template <class T>
int64_t readable_step(const T* const* rows, int64_t count) {
  const int64_t step = count > 1 ? rows[1] - rows[0] : 1;
  for (int64_t k = 2; k < count; ++k) {
    if (rows[k] - rows[k - 1] != step) return 0;
  }
  return step > 0 && step % (8 * kLine<T>) != 0 ? step : 0;
}

}  // namespace

template <class T>
void add_weight_gradient(Format format, Range rows, Range units, const RowMatrix<const T>& d_out,
                         const RowMatrix<const T>& in, T* d_weight, bool accumulate) {
  constexpr int64_t kWords = 256, kStripsWorthPacking = 24;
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
    const bool may_stay = format == kFormatOf<T> && packed_in.count() < kStripsWorthPacking;
    const int64_t in_place = may_stay ? readable_step(d_out_rows, depth) : 0;
    for (int64_t unit = units.begin; unit < units.end; unit += kRowBlock) {
      const int count = lesser(kRowBlock, units.end - unit);
      for (int i = 0; i < count; ++i) {
        a[i] = d_out_rows[0] + unit + i;
        c[i] = d_weight + (unit + i) * in.width;
      }
      if (!in_place) {
        Operand<T> block(format, Columns(count), depth);
        block.give_room(scratch.data());
        block.pack_rows({0, block.count()}, [&](int64_t k) { return d_out_rows[k] + unit; });
        for (int i = 0; i < count; ++i) a[i] = block.strips[i / kLanes<T>].data + i % kLanes<T>;
      }
      // With few steps the time goes to the stores, which are fastest along a few rows.
      const int at_once = depth <= 16 ? 4 : count;
      for (int i = 0; i < count; i += at_once) {
        multiply<T>(lesser(at_once, count - i), {a + i}, packed_in, {c + i},
                    {accumulate, /*word_step=*/in_place ? in_place : kLanes<T>});
      }
    }
  }
}

template <class T>
void apply_weight(Precision precision, int64_t rows, const RowMatrix<const T>& in, const T* weight,
                  const RowMatrix<T>& out) {
  Operand<T> operand(precision, weight, 0, Columns(out.width), in.width);
  const bool packs = !precision.packed && rows > kRowBlock;
  const Scratch<T> packed(packs ? operand.packed_size() : 0);
  if (packs) {
    operand.give_room(packed.data());
    parallel_ranges(operand.count(), threads_for(operand.packed_size() * sizeof(T), kByteGrain),
                    [&](Range strips) { operand.pack(strips); });
  }
  parallel_ranges(rows, threads_for_product(operand.format, rows, in.width, out.width),
                  [&](Range range) { multiply_rows(range, in, operand, out, false); });
}

template <class T>
Transposed<T>::Transposed(Crew crew, Precision precision, int64_t rows, const void* weight,
                          int64_t depth, int64_t width)
    : weight(weight) {
  if (rows <= kRowsInPlace && Operand<T>::can_stay_in_place(precision, width)) return;
  packed = std::make_shared<Operand<T>>(operand_format<T>(precision), Columns(width), depth);
  memory = Scratch<T>(packed->packed_size());
  packed->give_room(memory.data());
  crew.share(packed->count(), 1, [=, operand = packed](Range strips) {
    operand->pack_matrix(strips, precision.matrices(), weight, width);
  });
}

template <class T>
void input_gradient(Crew crew, int64_t rows, const GradientTerm<T>* terms, int count,
                    const RowMatrix<T>& d_in, bool accumulate) {
  if (!terms[0].weight->packed) {
    // Few rows: threads share the columns, so that each reads only a part of the weight.
    return crew.share(d_in.width, kLine<T>, [=](Range units) {
      for (int i = 0; i < count; ++i) {
        const auto& [d_out, weight] = terms[i];
        multiply_rows({0, rows}, d_out,
                      Operand<T>::rows_in_place(weight->weight, d_out.width, d_in.width, units),
                      d_in, accumulate || i > 0);
      }
    });
  }
  // Several jobs each, with which a thread that is ahead helps out.
  constexpr int64_t kJobRows = 96;
  const int64_t jobs = crew.size * ceil_div(rows, crew.size * kJobRows);
  for (int64_t job = 0; job < jobs; ++job) {
    crew.jobs.add(crew.first + job * crew.size / jobs, [=] {
      for (int i = 0; i < count; ++i) {
        multiply_rows(split(rows, job, jobs), terms[i].d_out, *terms[i].weight->packed, d_in,
                      accumulate || i > 0);
      }
    });
  }
}

template <class T>
void weight_gradient(Crew crew, Precision precision, int64_t rows, const RowMatrix<const T>& d_out,
                     const RowMatrix<const T>& in, T* d_weight, bool accumulate) {
  const int64_t size = d_out.width * in.width;
  if (rows == 0) return zero(d_weight, {0, accumulate ? 0 : size});
  const Format format = operand_format<T>(precision);
  // Threads that split the units all read every input; ones that split the steps each need a copy
  // of the gradient. The second is better while those copies are small.
  if (size * crew.size * 8 <= rows * (d_out.width + in.width)) {
    share_sum(crew, rows, size, d_weight, accumulate, [=](Range range, T* sums) {
      add_weight_gradient(format, range, {0, d_out.width}, d_out, in, sums, true);
    });
  } else {
    crew.share(d_out.width, kLanes<T>, [=](Range units) {
      add_weight_gradient(format, {0, rows}, units, d_out, in, d_weight, accumulate);
    });
  }
}

#define TE_INSTANTIATE(T)                                                                       \
  template struct Transposed<T>;                                                                \
  template void apply_weight(Precision, int64_t, const RowMatrix<const T>&, const T*,           \
                             const RowMatrix<T>&);                                              \
  template void input_gradient(Crew, int64_t, const GradientTerm<T>*, int, const RowMatrix<T>&, \
                               bool);                                                           \
  template void add_weight_gradient(Format, Range, Range, const RowMatrix<const T>&,            \
                                    const RowMatrix<const T>&, T*, bool);                       \
  template void weight_gradient(Crew, Precision, int64_t, const RowMatrix<const T>&,            \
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
