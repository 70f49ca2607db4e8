// SVDF has no feedback, so it is one product and one filter over time, each parallel over all
// steps.
//
// Histories lie one after another as [position][rank][unit]: that order, unlike the caller's
// [unit][rank], lets a vector of units sum over its rank without shuffles.
#include "core/svdf.h"

#include <algorithm>

#include "cpu/linear.h"
#include "cpu/padding.h"
#include "cpu/simd_math.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

// Calls body(first, count) over `range`, with the count a compile-time constant, so that several
// independent sums are in flight.
template <class Body>
TE_INLINE void unrolled(Range range, const Body& body) {
  int64_t i = range.begin;
  for (; i + 8 <= range.end; i += 8) body(i, std::integral_constant<int, 8>{});
  for (; i + 2 <= range.end; i += 2) body(i, std::integral_constant<int, 2>{});
  if (i < range.end) body(i, std::integral_constant<int, 1>{});
}

// sums[i] += the sum over m of taps[m * tap_stride] * signal[(i + m) * stride].
template <class T, int kCount, class At>
TE_INLINE void correlate(Vec<T> (&sums)[kCount], At at, const T* taps, int64_t tap_stride,
                         int64_t tap_count, const T* signal, int64_t stride) {
  for (int64_t m = 0; m < tap_count; ++m, taps += tap_stride, signal += stride) {
    const Vec<T> tap = at.load(taps);
    TE_UNROLL for (int i = 0; i < kCount; ++i) sums[i] += tap * at.load(signal + i * stride);
  }
}

// to[column][row] (+)= from[row][column].
template <class T>
void transpose_matrix(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to,
                      int64_t to_stride, bool accumulate = false) {
  for (int64_t row = 0; row < rows; row += kLanes<T>) {
    const At<T, false> down{row, int(lesser(kLanes<T>, rows - row))};
    for (int64_t column = 0; column < columns; column += kLanes<T>) {
      const At<T, false> across{column, int(lesser(kLanes<T>, columns - column))};
      Vec<T> square[kLanes<T>];
      TE_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = i < down.count ? across.load(from + (row + i) * from_stride) : Vec<T>{};
      }
      transpose<T>(square);
      for (int i = 0; i < across.count; ++i) {
        T* line = to + (column + i) * to_stride;
        down.store(line, accumulate ? down.load(line) + square[i] : square[i]);
      }
    }
  }
}

// Where things lie, and the conversions from and to the caller's layouts.
template <class T>
class Layout {
 public:
  explicit Layout(const Svdf<T>& call) : call_(call), first_rows_(call.batch.size + 1) {
    for (int64_t b = 0; b < call.batch.size; ++b) {
      first_rows_[b + 1] = first_rows_[b] + call.batch.length(b);
    }
    sequences_.reserve(live_rows());
    for (int64_t b = 0; b < call.batch.size; ++b) sequences_.resize(first_rows_[b + 1], b);
  }

  // Live rows are numbered sequence by sequence.
  int64_t live_rows() const { return first_rows_.back(); }
  int64_t row(int64_t b, int64_t t) const { return first_rows_[b] + t; }
  int64_t start(int64_t b) const { return first_rows_[b] + b * call_.past(); }
  int64_t positions() const { return start(call_.batch.size); }

  template <class U>
  RowMatrix<U> steps(const Steps<U>& tensor, int64_t width) const {
    return {[this, tensor](int64_t row) {
              const int64_t b = sequences_[row];
              return call_.batch.at(tensor, b, row - first_rows_[b]);
            },
            width};
  }

  template <class U>
  RowMatrix<U> features(U* history) const {
    return {[this, history](int64_t row) {
              return history + (row + (sequences_[row] + 1) * call_.past()) * call_.filters();
            },
            call_.filters()};
  }

  // Calls body(b, steps) in parallel on pieces of sequences that cover the live rows.
  template <class Body>
  void each_piece(double work_per_row, const Body& body) const {
    const int threads = threads_for(live_rows() * work_per_row, kByteGrain);
    parallel_ranges(live_rows(), threads, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end;) {
        const int64_t b = sequences_[row], end = lesser(rows.end, first_rows_[b + 1]);
        body(b, Range{row - first_rows_[b], end - first_rows_[b]});
        row = end;
      }
    });
  }

  template <class Body>
  void each_state(const Body& body) const {
    const int64_t size = call_.filters() * call_.memory;
    const int threads = threads_for(double(call_.batch.size) * size * sizeof(T), kByteGrain);
    parallel_ranges(call_.batch.size, threads, [&](Range sequences) {
      for (int64_t b = sequences.begin; b < sequences.end; ++b) body(b, b * size);
    });
  }

  // From the first `count` columns of [filter][memory] to as many positions.
  void to_positions(const T* from, int64_t count, T* to, bool accumulate = false) const {
    for (int64_t k = 0; k < call_.rank; ++k) {
      transpose_matrix(from + k * call_.memory, call_.rank * call_.memory, call_.units, count,
                       to + k * call_.units, call_.filters(), accumulate);
    }
  }

  // The way back; the remaining columns become zero.
  void from_positions(const T* from, int64_t count, T* to) const {
    if (count < call_.memory) zero(to, {0, call_.filters() * call_.memory});
    for (int64_t k = 0; k < call_.rank; ++k) {
      transpose_matrix(from + k * call_.units, call_.filters(), count, call_.units,
                       to + k * call_.memory, call_.rank * call_.memory);
    }
  }

  // Takes the rows of a feature weight from [outer][inner] to [inner][outer].
  void reorder_filters(const T* from, int64_t outer, int64_t inner, T* to) const {
    const int64_t width = call_.input_size;
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t j = 0; j < inner; ++j) {
        copy_or_zero(to + (j * outer + i) * width, from + (i * inner + j) * width, {0, width});
      }
    }
  }

 private:
  const Svdf<T>& call_;
  std::vector<int64_t> first_rows_, sequences_;
};

// Calls body(run, forgotten) on the runs of steps whose windows resets shorten by as much.
template <class T, class Body>
void each_run(const Svdf<T>& call, int64_t b, Range steps, const Body& body) {
  if (!call.reset.data) return body(steps, 0);
  for (int64_t begin = steps.begin, end; begin < steps.end; begin = end) {
    const int64_t forgotten = call.forgotten(b, begin);
    for (end = begin + 1; end < steps.end && call.forgotten(b, end) == forgotten;) ++end;
    body(Range{begin, end}, forgotten);
  }
}

// Zeroes the columns of a state [filter][memory] that lie before a reset.
template <class T>
void forget(const Svdf<T>& call, int64_t b, T* state) {
  const int64_t count = call.forgotten_at_end(b, call.batch.length(b));
  for (int64_t f = 0; count > 0 && f < call.filters(); ++f)
    zero(state + f * call.memory, {0, count});
}

template <class T>
struct Weights {
  Scratch<T> taps, reordered;
  const T* features;

  // A frozen layer's rows were reordered as they were packed.
  static bool reorders(const Svdf<T>& call) { return call.rank > 1 && !call.precision.packed; }

  Weights(const Svdf<T>& call, const Layout<T>& layout)
      : taps(call.memory * call.filters()),
        reordered(reorders(call) ? call.filters() * call.input_size : 0),
        features(reorders(call) ? reordered.data() : call.feature_weights) {
    layout.to_positions(call.time_weights, call.memory, taps.data());
    if (reorders(call)) {
      layout.reorder_filters(call.feature_weights, call.units, call.rank, reordered.data());
    }
  }
};

template <class T>
void filter_forward(const Svdf<T> call, const Layout<T>& layout, const T* taps, const T* history,
                    const Steps<T> output, int64_t b, Range steps, int64_t forgotten) {
  const int64_t filters = call.filters(), units = call.units;
  T* const slopes = call.saved ? call.slopes() + layout.row(b, 0) * units : nullptr;
  history += (layout.start(b) + forgotten) * filters;
  taps += forgotten * filters;
  unrolled(steps, [&](int64_t t, auto size) TE_LAMBDA {
    constexpr int kCount = decltype(size)::value;
    T* rows[kCount];
    for (int i = 0; i < kCount; ++i) rows[i] = call.batch.at(output, b, t + i);
    each_vector<T>({0, units}, [&](auto at) TE_LAMBDA {
      Vec<T> sums[kCount] = {};
      for (int64_t first = 0; first < filters; first += units) {
        correlate<T>(sums, at, taps + first, filters, call.memory - forgotten,
                     history + t * filters + first, filters);
      }
      const Vec<T> bias = call.bias ? at.load(call.bias) : Vec<T>{};
      TE_UNROLL for (int i = 0; i < kCount; ++i) {
        const auto result = call.activate(sums[i] + bias);
        at.store(rows[i], result.value);
        if (slopes) at.store(slopes + (t + i) * units, result.slope);
      }
    });
  });
}

// d_sums has a row of units per position, zero where there is no step, and past() more at the end.
template <class T>
void filter_backward(const Svdf<T> call, const T* taps, const T* d_sums, T* d_history,
                     Range positions) {
  const int64_t filters = call.filters(), units = call.units;
  const T* newest_tap = taps + call.past() * filters;
  unrolled(positions, [&](int64_t p, auto size) TE_LAMBDA {
    constexpr int kCount = decltype(size)::value;
    for (int64_t first = 0; first < filters; first += units) {
      each_vector<T>({0, units}, [&](auto at) TE_LAMBDA {
        Vec<T> sums[kCount] = {};
        correlate<T>(sums, at, newest_tap + first, -filters, call.memory, d_sums + p * units,
                     units);
        TE_UNROLL for (int i = 0; i < kCount; ++i) {
          at.store(d_history + (p + i) * filters + first, sums[i]);
        }
      });
    }
  });
}

// Adds the terms of the windows that start at `starts`.
template <class T>
void add_tap_gradients(const Svdf<T> call, const T* d_sums, const T* history, Range starts,
                       T* d_taps) {
  constexpr int64_t kWindows = 32;  // few enough to stay in cache across the units
  const int64_t filters = call.filters(), units = call.units;
  for (int64_t p = starts.begin; p < starts.end; p += kWindows) {
    for (int64_t first = 0; first < filters; first += units) {
      each_vector<T>({0, units}, [&](auto at) TE_LAMBDA {
        unrolled({0, call.memory}, [&](int64_t m, auto size) TE_LAMBDA {
          constexpr int kCount = decltype(size)::value;
          Vec<T> sums[kCount] = {};
          correlate<T>(sums, at, d_sums + (p + call.past()) * units, units,
                       lesser(kWindows, starts.end - p), history + (p + m) * filters + first,
                       filters);
          TE_UNROLL for (int i = 0; i < kCount; ++i) {
            T* row = d_taps + (m + i) * filters + first;
            at.store(row, at.load(row) + sums[i]);
          }
        });
      });
    }
  }
}

// Sets the rows of the steps whose windows are whole and zeroes the others, or sets the others.
template <class T>
void sum_gradients(const Svdf<T>& call, const Layout<T>& layout, const Steps<const T>& d_output,
                   T* d_sums, bool whole) {
  const int64_t units = call.units;
  for (int64_t b = 0; b <= call.batch.size; ++b) {
    zero(d_sums + layout.start(b) * units, {0, call.past() * units});
  }
  layout.each_piece(units * sizeof(T), [&](int64_t b, Range steps) {
    for (int64_t t = steps.begin; t < steps.end; ++t) {
      const bool wanted = whole == (call.forgotten(b, t) == 0);
      if (!wanted && !whole) continue;
      const T* from = wanted && d_output.data ? call.batch.at(d_output, b, t) : nullptr;
      const T* slope = call.slopes() + layout.row(b, t) * units;
      T* to = d_sums + (layout.start(b) + call.past() + t) * units;
      each_vector<T>({0, units}, [&](auto at) TE_LAMBDA {
        at.store(to, from ? at.load(from) * at.load(slope) : Vec<T>{});
      });
    }
  });
}

// Adds the terms of the windows that resets shorten, which the loops above have taken as zero.
// Each thread has units of its own. `d_taps` may be null.
template <class T>
void add_short_windows(const Svdf<T>& call, const Layout<T>& layout, const T* taps, const T* d_sums,
                       T* d_history, T* d_taps) {
  const int64_t filters = call.filters(), units = call.units;
  const int threads = threads_for(double(layout.live_rows()) * filters * call.memory, kByteGrain);
  parallel(threads, [&](int64_t part) {
    const Range own = split(units, part, threads, 64 / sizeof(T));
    for (int64_t b = 0; b < call.batch.size; ++b) {
      for (int64_t t = 0; t < call.batch.length(b); ++t) {
        const int64_t forgotten = call.forgotten(b, t), start = layout.start(b) + t;
        if (forgotten == 0) continue;
        each_vector<T>(own, [&](auto at) TE_LAMBDA {
          const Vec<T> d_sum = at.load(d_sums + (start + call.past()) * units);
          for (int64_t tap = forgotten * filters; tap < call.memory * filters; tap += units) {
            const int64_t value = start * filters + tap;
            at.store(d_history + value, at.load(d_history + value) + d_sum * at.load(taps + tap));
            if (!d_taps) continue;
            at.store(d_taps + tap, at.load(d_taps + tap) + d_sum * at.load(call.saved + value));
          }
        });
      }
    }
  });
}

template <class T>
void tap_gradients(const Svdf<T>& call, const Layout<T>& layout, const T* d_sums, T* d_taps) {
  const int64_t count = call.filters() * call.memory;
  const int64_t windows = greater(0, layout.positions() - call.past());
  parallel_sum<T>(
      windows, threads_for(double(windows) * count, kMultiplyAddGrain), count, d_taps, false,
      [&](Range starts, T* sums) { add_tap_gradients(call, d_sums, call.saved, starts, sums); });
}

template <class T>
int feature_threads(const Svdf<T>& call, const Layout<T>& layout) {
  return threads_for_product(operand_format<T>(call.precision), layout.live_rows() + 2,
                             call.filters(), call.input_size);
}

template <class T>
void feature_input_gradient(const Svdf<T>& call, const SvdfBackward<T>& io, const Layout<T>& layout,
                            const T* features, const T* d_history) {
  clear_padding(call.batch, layout.live_rows(), io.d_input, call.input_size);
  Jobs packing(threads_for(call.filters() * call.input_size * sizeof(T), kByteGrain));
  const Transposed<T> weight(packing, call.precision, layout.live_rows(), features, call.filters(),
                             call.input_size);
  packing.run();
  const GradientTerm<T> term{layout.features(d_history), &weight};
  Jobs jobs(feature_threads(call, layout));
  input_gradient<T>(jobs, layout.live_rows(), &term, 1, layout.steps(io.d_input, call.input_size),
                    false);
  jobs.run();
}

template <class T>
void weight_gradients(const Svdf<T>& call, const SvdfBackward<T>& io, const Layout<T>& layout,
                      const T* d_sums, const T* d_history, const T* d_taps) {
  const Scratch<T> reordered(call.filters() * call.input_size);
  layout.from_positions(d_taps, call.memory, io.d_time_weights);
  Jobs jobs(feature_threads(call, layout));
  weight_gradient<T>(jobs, call.precision, layout.live_rows(), layout.features(d_history),
                     layout.steps(call.input, call.input_size), reordered.data(), false);
  jobs.run();
  layout.reorder_filters(reordered.data(), call.rank, call.units, io.d_feature_weights);
  if (io.d_bias) {
    parallel_column_sums<T>({d_sums, call.units}, layout.positions(), call.units, io.d_bias);
  }
}

}  // namespace
}  // namespace torch_ext::cpu

namespace torch_ext::backend {

template <class T>
void svdf_forward(const Svdf<T>& call, const SvdfForward<T>& io) {
  const cpu::Layout<T> layout(call);
  const cpu::Weights<T> weights(call, layout);
  const int64_t filters = call.filters();
  const cpu::Scratch<T> scratch(call.saved ? 0 : layout.positions() * filters);
  T* const history = call.saved ? call.saved : scratch.data();

  cpu::apply_weight(call.precision, layout.live_rows(), layout.steps(call.input, call.input_size),
                    weights.features, layout.features(history));
  layout.each_state([&](int64_t b, int64_t offset) {
    T* own = history + layout.start(b) * filters;
    if (io.initial) {
      layout.to_positions(io.initial + offset, call.past(), own);
    } else {
      cpu::zero(own, {0, call.past() * filters});
    }
    layout.from_positions(own + call.batch.length(b) * filters, call.past(), io.final + offset);
    cpu::forget(call, b, io.final + offset);
  });
  cpu::clear_padding(call.batch, layout.live_rows(), io.output, call.units);
  layout.each_piece(filters * call.memory, [&](int64_t b, Range steps) {
    cpu::each_run(call, b, steps, [&](Range run, int64_t forgotten) {
      cpu::filter_forward(call, layout, weights.taps.data(), history, io.output, b, run, forgotten);
    });
  });
}

template <class T>
void svdf_backward(const Svdf<T>& call, const SvdfBackward<T>& io) {
  const cpu::Layout<T> layout(call);
  const cpu::Weights<T> weights(call, layout);
  const int64_t filters = call.filters(), positions = layout.positions();
  const cpu::Scratch<T> d_sums((positions + call.past()) * call.units);
  const cpu::Scratch<T> d_history(positions * filters);
  const cpu::Scratch<T> d_taps(io.d_time_weights ? filters * call.memory : 0);

  cpu::sum_gradients(call, layout, io.d_output, d_sums.data(), /*whole=*/true);
  const int threads =
      cpu::threads_for(double(positions) * filters * call.memory, cpu::kMultiplyAddGrain);
  cpu::parallel_ranges(positions, threads, [&](Range range) {
    cpu::filter_backward(call, weights.taps.data(), d_sums.data(), d_history.data(), range);
  });
  if (io.d_time_weights) cpu::tap_gradients<T>(call, layout, d_sums.data(), d_taps.data());
  if (call.reset.data) {
    cpu::sum_gradients(call, layout, io.d_output, d_sums.data(), /*whole=*/false);
    cpu::add_short_windows<T>(call, layout, weights.taps.data(), d_sums.data(), d_history.data(),
                              d_taps.data());
  }
  layout.each_state([&](int64_t b, int64_t offset) {
    T* own = d_history.data() + layout.start(b) * filters;
    if (io.d_final) {
      const int64_t length = call.batch.length(b), skipped = call.forgotten_at_end(b, length);
      layout.to_positions(io.d_final + offset + skipped, call.past() - skipped,
                          own + (length + skipped) * filters, /*accumulate=*/true);
    }
    if (io.d_initial) layout.from_positions(own, call.past(), io.d_initial + offset);
  });
  if (io.d_input.data) {
    cpu::feature_input_gradient<T>(call, io, layout, weights.features, d_history.data());
  }
  if (io.d_time_weights) {
    cpu::weight_gradients<T>(call, io, layout, d_sums.data(), d_history.data(), d_taps.data());
  }
}

template void svdf_forward(const Svdf<float>&, const SvdfForward<float>&);
template void svdf_forward(const Svdf<double>&, const SvdfForward<double>&);
template void svdf_backward(const Svdf<float>&, const SvdfBackward<float>&);
template void svdf_backward(const Svdf<double>&, const SvdfBackward<double>&);

}  // namespace torch_ext::backend
