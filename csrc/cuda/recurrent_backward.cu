// A driver fills a gradient row per step; GEMMs over all those rows then give the gradients of the
// input and the weights. Padded rows are zero on both sides of each.
#include "cells/all.h"
#include "cuda/driver.h"
#include "cuda/sums.h"

namespace torch_ext::cuda {
namespace {

// A stage's source at every step, as its product took it.
template <class T>
Operand source_rows(const Loop<T>& loop, int direction, const Product& product, Format format) {
  const Recurrence<T>& call = loop.call;
  const int64_t rows = call.batch.rows, stride = call.plan.record_width;
  const T* source = call.saved + direction * rows * stride + product.source;
  if (!call.drops(product)) {
    return converted({source, kFormatOf<T>, rows, product.depth, stride}, format);
  }
  const Operand dropped(format, rows, product.depth);
  const Matrix to = dropped;
  const runtime::Buffer<Position> table = locate_rows(call.batch);
  const Position* positions = table.data();
  each_cell(rows, product.depth, [=] __device__(int64_t row, int64_t unit) {
    const Position at = positions[row];
    const T factor = at.live() ? loop.dropout({direction, at.b}, unit) : T(0);
    store_as(Operand::row(to, row), unit, format, source[row * stride + unit] * factor);
  });
  return dropped;
}

template <class T>
void vector_gradients(const Recurrence<T>& call, const T* records, const T* gradients,
                      T* const* d_weights) {
  const Plan& plan = call.plan;
  for (const Reduction& reduction : plan.reductions) {
    const auto [first, second] = reduction.destinations(d_weights);
    if (!first) continue;
    column_sums(reduction.summands(gradients, plan.gradient_width, records, plan.record_width),
                call.batch.rows, reduction.count, first);
    if (!second) continue;
    check(cudaMemcpyAsync(second, first, reduction.count * sizeof(T), cudaMemcpyDeviceToDevice,
                          stream()));
  }
}

template <class T>
void finish_gradients(const BackwardLoop<T>& loop) {
  const Recurrence<T>& call = loop.call;
  const RecurrentBackward<T>& io = loop.io;
  const Plan& plan = call.plan;
  if (!io.d_input.data && !io.wants_weights) return;
  const Precision precision = gemm_precision(call.precision);
  const int64_t rows = call.batch.rows;
  const Operand d_targets = converted({loop.gradients, kFormatOf<T>, call.directions * rows,
                                       plan.sums_width + plan.blank_width, plan.gradient_width},
                                      precision.operand);
  const auto d_target = [&](int d, const Product& product) {
    return d_targets.part({d * rows, (d + 1) * rows},
                          {product.target, product.target + product.width()});
  };

  bool accumulate = false;
  for (int d = 0; io.d_input.data && d < call.directions; ++d) {
    for (const Product& product : plan.inputs) {
      multiply(matrix_at(io.d_input.data, rows, plan.input_size), d_target(d, product),
               converted(loop.weight(d, product), precision.operand),
               std::exchange(accumulate, true));
    }
  }
  if (!io.wants_weights) return;
  const Operand input = live_rows(call.batch, call.input, plan.input_size, precision);
  for (int d = 0; d < call.directions; ++d) {
    const auto through = [&](const Product& product, const Matrix& source) {
      const T* d_weight = io.d_weights[d][product.weight] + product.weight_offset();
      multiply(matrix_at(d_weight, product.width(), product.depth),
               d_target(d, product).transposed(), source);
    };
    for (const Product& product : plan.inputs) through(product, input);
    for (const Product& product : plan.stages) {
      through(product, source_rows<T>(loop, d, product, precision.operand));
    }
    vector_gradients<T>(call, call.saved + d * rows * plan.record_width,
                        loop.gradients + d * rows * plan.gradient_width, io.d_weights[d]);
  }
}

}  // namespace
}  // namespace torch_ext::cuda

namespace torch_ext::backend {

template <class Cell, class T>
void recurrent_backward(const Recurrence<T>& call, const Cell* cells,
                        const RecurrentBackward<T>& io) {
  const Batch& batch = call.batch;
  cuda::check_lengths(batch);
  const int64_t size = call.directions * batch.rows * call.plan.gradient_width;
  const runtime::Buffer<T> gradients(size);
  if (batch.may_have_padding()) cuda::zero(gradients.data(), size);
  for (int part = 0; part < Cell::kStates; ++part) {
    if (T* d_restart = io.d_restart.part[part]) {
      cuda::zero(d_restart, call.state_index(part, call.directions, 0));
    }
  }
  const cuda::BackwardLoop<T> loop{{call, {0, batch.steps}}, io, gradients.data()};
  cuda::drive(loop, cells);
  cuda::finish_gradients(loop);
}

TE_FOR_EACH_CELL(TE_INSTANTIATE_BACKWARD)

}  // namespace torch_ext::backend
