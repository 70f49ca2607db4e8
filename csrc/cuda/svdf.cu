// SVDF as one GEMM and one filter over time. Neighbouring threads take neighbouring filters.
#include "core/svdf.h"

#include "cuda/matrices.h"
#include "cuda/sums.h"

namespace torch_ext::cuda {
namespace {

// The projected steps as [rows, filters], then the incoming states as [batch, past, filters].
template <class T>
struct History {
  Batch batch;
  int64_t past, filters;
  T* features;

  History(const Svdf<T>& call, T* data)
      : batch(call.batch), past(call.past()), filters(call.filters()), features(data) {}

  TE_DEVICE T* at(int64_t b, int64_t position) const {
    if (position < past) return features + (batch.rows + b * past + position) * filters;
    return batch.at(as_steps(batch, features, filters), b, position - past);
  }
};

template <class T>
Matrix feature_weights(const Svdf<T>& call) {
  return matrix_at(call.feature_weights, call.filters(), call.input_size);
}

template <class T>
Operand input_of(const Svdf<T>& call) {
  const Steps<const char> bytes{reinterpret_cast<const char*>(call.input.data),
                                call.input.sequence_stride * int64_t(sizeof(T)),
                                call.input.step_stride * int64_t(sizeof(T))};
  return live_rows(call.batch, bytes, call.input_size, {kFormatOf<T>, kFormatOf<T>});
}

template <class T>
void transpose(const T* from, int64_t rows, int64_t columns, T* to) {
  each_cell(columns, rows, [=] __device__(int64_t column, int64_t row) {
    to[column * rows + row] = from[row * columns + column];
  });
}

// The time weights as [memory, filters].
template <class T>
runtime::Buffer<T> transposed_taps(const Svdf<T>& call) {
  const runtime::Buffer<T> taps(call.memory * call.filters());
  transpose(call.time_weights, call.filters(), call.memory, taps.data());
  return taps;
}

template <class T>
void load_states(const Svdf<T>& call, const T* initial, const History<T>& history) {
  each_cell(call.batch.size * call.past(), call.filters(), [=] __device__(int64_t row, int64_t f) {
    const int64_t b = row / call.past(), m = row % call.past();
    history.at(b, m)[f] = initial ? initial[(b * call.filters() + f) * call.memory + m] : T(0);
  });
}

template <class T>
void store_states(const Svdf<T>& call, const History<T>& history, T* final) {
  each_cell(call.batch.size * call.filters(), call.memory, [=] __device__(int64_t row, int64_t m) {
    const int64_t b = row / call.filters(), f = row % call.filters();
    const int64_t length = safe_length(call.batch, b);
    const bool kept = m < call.past() && m >= call.forgotten_at_end(b, length);
    final[row * call.memory + m] = kept ? history.at(b, length + m)[f] : T(0);
  });
}

template <class T>
void filter_forward(const Svdf<T>& call, const Position* positions, const T* taps,
                    const History<T>& history, T* output) {
  each_cell(call.batch.rows, call.units, [=] __device__(int64_t row, int64_t unit) {
    const Position at = positions[row];
    Sloped<T> result{};
    if (at.live()) {
      T sum = call.bias ? call.bias[unit] : T(0);
      for (int64_t m = call.forgotten(at.b, at.t); m < call.memory; ++m) {
        const T* values = history.at(at.b, at.t + m);
        for (int64_t f = unit * call.rank; f < (unit + 1) * call.rank; ++f) {
          sum += taps[m * call.filters() + f] * values[f];
        }
      }
      result = call.activate(sum);
    }
    output[row * call.units + unit] = result.value;
    if (call.saved) call.slopes()[row * call.units + unit] = result.slope;
  });
}

template <class T>
struct Backward {
  Svdf<T> call;
  SvdfBackward<T> io;
  const Position* positions;
  const T* taps;
  T* d_sums;  // [rows, units]

  // From the outputs whose windows hold this position, and from the outgoing state.
  TE_DEVICE T d_history(int64_t b, int64_t position, int64_t f) const {
    const int64_t length = safe_length(call.batch, b), kept = position - length;
    const Steps<T> steps = as_steps(call.batch, d_sums + f / call.rank, call.units);
    T sum = 0;
    // A reset at step t hides what lies before t's own position, from t and from all later steps.
    for (int64_t t = greater(0, position - call.past()); t < lesser(length, position + 1); ++t) {
      if (position - t < call.past() && call.reset.data && *call.batch.at(call.reset, b, t)) {
        return sum;
      }
      sum += taps[(position - t) * call.filters() + f] * *call.batch.at(steps, b, t);
    }
    if (io.d_final && kept >= 0) sum += io.d_final[(b * call.filters() + f) * call.memory + kept];
    return sum;
  }
};

template <class T>
void sum_gradients(const Backward<T>& pass) {
  each_cell(pass.call.batch.rows, pass.call.units, [=] __device__(int64_t row, int64_t unit) {
    const Position at = pass.positions[row];
    const int64_t i = row * pass.call.units + unit;
    pass.d_sums[i] =
        at.live() && pass.io.d_output.data
            ? pass.call.batch.at(pass.io.d_output, at.b, at.t)[unit] * pass.call.slopes()[i]
            : T(0);
  });
}

template <class T>
void filter_backward(const Backward<T>& pass, T* d_features) {
  const int64_t filters = pass.call.filters(), past = pass.call.past();
  each_cell(pass.call.batch.rows, filters, [=] __device__(int64_t row, int64_t f) {
    const Position at = pass.positions[row];
    d_features[row * filters + f] = at.live() ? pass.d_history(at.b, at.t + past, f) : T(0);
  });
  if (!pass.io.d_initial) return;
  each_cell(pass.call.batch.size * filters, past + 1, [=] __device__(int64_t row, int64_t m) {
    pass.io.d_initial[row * (past + 1) + m] =
        m < past ? pass.d_history(row / filters, m, row % filters) : T(0);
  });
}

template <class T>
void tap_gradients(const Backward<T>& pass) {
  const int64_t filters = pass.call.filters(), memory = pass.call.memory;
  const History<T> history(pass.call, pass.call.saved);
  const runtime::Buffer<T> d_taps(memory * filters);
  const auto term = [=] __device__(int64_t row, int64_t column) -> T {
    const Position at = pass.positions[row];
    const int64_t m = column / filters, f = column % filters;
    if (!at.live() || m < pass.call.forgotten(at.b, at.t)) return 0;
    return pass.d_sums[row * pass.call.units + f / pass.call.rank] * history.at(at.b, at.t + m)[f];
  };
  column_sums(pass.call.batch.rows, memory * filters, filters, term, d_taps.data());
  transpose<T>(d_taps.data(), memory, filters, pass.io.d_time_weights);
}

}  // namespace
}  // namespace torch_ext::cuda

namespace torch_ext::backend {

template <class T>
void svdf_forward(const Svdf<T>& call, const SvdfForward<T>& io) {
  cuda::check_lengths(call.batch);
  const runtime::Buffer<T> scratch(call.saved ? 0 : call.history_size());
  const cuda::History<T> history(call, call.saved ? call.saved : scratch.data());
  cuda::multiply(cuda::matrix_at(history.features, call.batch.rows, call.filters()),
                 cuda::input_of(call), cuda::feature_weights(call).transposed());
  cuda::load_states(call, io.initial, history);
  cuda::filter_forward<T>(call, cuda::locate_rows(call.batch).data(),
                          cuda::transposed_taps(call).data(), history, io.output.data);
  cuda::store_states(call, history, io.final);
}

template <class T>
void svdf_backward(const Svdf<T>& call, const SvdfBackward<T>& io) {
  cuda::check_lengths(call.batch);
  const int64_t rows = call.batch.rows, filters = call.filters();
  const runtime::Buffer<cuda::Position> positions = cuda::locate_rows(call.batch);
  const runtime::Buffer<T> taps = cuda::transposed_taps(call);
  const runtime::Buffer<T> d_sums(rows * call.units), d_projected(rows * filters);
  const cuda::Backward<T> pass{call, io, positions.data(), taps.data(), d_sums.data()};
  cuda::sum_gradients(pass);
  cuda::filter_backward(pass, d_projected.data());

  const cuda::Matrix d_features = cuda::matrix_at(d_projected.data(), rows, filters);
  if (io.d_input.data) {
    cuda::multiply(cuda::matrix_at(io.d_input.data, rows, call.input_size), d_features,
                   cuda::feature_weights(call));
  }
  if (!io.d_time_weights) return;
  cuda::multiply(cuda::matrix_at(io.d_feature_weights, filters, call.input_size),
                 d_features.transposed(), cuda::input_of(call));
  cuda::tap_gradients(pass);
  if (io.d_bias) cuda::column_sums<T>({d_sums.data(), call.units}, rows, call.units, io.d_bias);
}

template void svdf_forward(const Svdf<float>&, const SvdfForward<float>&);
template void svdf_forward(const Svdf<double>&, const SvdfForward<double>&);
template void svdf_backward(const Svdf<float>&, const SvdfBackward<float>&);
template void svdf_backward(const Svdf<double>&, const SvdfBackward<double>&);

}  // namespace torch_ext::backend
