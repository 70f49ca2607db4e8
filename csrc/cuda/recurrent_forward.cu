// GEMMs project the input; then a driver runs the steps.
#include "cells/all.h"
#include "cuda/driver.h"

namespace torch_ext::cuda {
namespace {

// The products of the input's rows in one direction, from the sums' row `first` on.
template <class T>
void project(const ForwardLoop<T>& loop, int direction, const Matrix& input, int64_t first) {
  for (const Product& product : loop.call.plan.inputs) {
    const Matrix sums{loop.sums + first * loop.sums_stride + product.target, kFormatOf<T>,
                      input.rows, product.width(), loop.sums_stride};
    multiply(sums, input, converted(loop.weight(direction, product), input.format).transposed());
  }
}

// The most steps whose sums inference holds at once; each window loads the weights again.
template <class T>
int64_t window_size(const Recurrence<T>& call) {
  const int64_t budget =
      greater(kLeastWindowBytes, 2 * int64_t(device_attribute(cudaDevAttrL2CacheSize)));
  const int64_t row_bytes = call.directions * call.plan.sums_width * sizeof(T);
  if (call.saved || call.batch.size == 0 || call.batch.rows * row_bytes <= budget) return 0;
  return greater(1, budget / (call.batch.size * row_bytes));
}

template <class T>
void run_forward(const Recurrence<T>& call, const RecurrentForward& io,
                 const std::function<void(const ForwardLoop<T>&)>& drive) {
  const Batch& batch = call.batch;
  const Plan& plan = call.plan;
  const Precision precision = gemm_precision(call.precision);
  check_lengths(batch);
  if (batch.may_have_padding()) {
    // Backward's GEMMs read the padded rows of the records.
    if (call.saved) zero(call.saved, call.directions * batch.rows * plan.record_width);
    for (int part = 0; part < plan.outputs; ++part) {
      zero(io.outputs[part].data,
           batch.rows * call.directions * plan.states[part].width * bytes_of(precision.stored));
    }
  }

  const int64_t window = window_size(call), rows = window ? window * batch.size : batch.rows;
  const runtime::Buffer<T> sums(call.saved ? 0 : call.directions * rows * plan.sums_width);
  ForwardLoop<T> loop{{call, {0, batch.steps}}, io, sums.data(), plan.sums_width};
  if (call.saved) {
    loop.sums = call.saved;
    loop.sums_stride = plan.record_width;
  }
  if (!window) {
    const Operand input = live_rows(batch, call.input, plan.input_size, precision);
    for (int d = 0; d < call.directions; ++d) project(loop, d, input, d * rows);
    return drive(loop);
  }

  const runtime::Buffer<T> carried(call.directions * batch.size * plan.state_size);
  const int64_t longest = greater(1, longest_length(batch));
  loop.carried = carried.data();
  for (int64_t begin = 0; begin < longest; begin += window) {
    loop.steps = {begin, lesser(begin + window, longest)};
    for (int d = 0; d < call.directions; ++d) {
      const Operand input =
          window_rows(batch, call.input, plan.input_size, precision, loop.steps, call.reversed(d));
      project(loop, d, input, d * input.rows);
    }
    drive(loop);
  }
}

}  // namespace
}  // namespace torch_ext::cuda

namespace torch_ext::backend {

bool reads_half_types() { return true; }

template <class Cell, class T>
void recurrent_forward(const Recurrence<T>& call, const Cell* cells, const RecurrentForward& io) {
  cuda::run_forward<T>(call, io,
                       [&](const cuda::ForwardLoop<T>& loop) { cuda::drive(loop, cells); });
}

TE_FOR_EACH_CELL(TE_INSTANTIATE_FORWARD)

}  // namespace torch_ext::backend
