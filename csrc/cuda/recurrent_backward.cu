// A driver fills a gradient row per step; GEMMs over all those rows then give the gradients of the
// input and the weights. Padded rows are zero on both sides of each.
#include "cells/all.h"
#include "cuda/driver.h"
#include "cuda/sums.h"

namespace torch_ext::cuda {
namespace {

template <class Cell, class T>
runtime::Matrix<T> d_target(const Recurrence<Cell>& call, const T* gradients,
                            const Product& product) {
  return {gradients + product.target, call.batch.rows, product.width(), call.plan.gradient_width};
}

template <class Cell, class T>
void weight_gradients(const Recurrence<Cell>& call, const runtime::Matrix<T>& input,
                      const T* records, const T* gradients, T* const* d_weights) {
  const Plan& plan = call.plan;
  const int64_t rows = call.batch.rows;
  const auto through = [&](const Product& product, const runtime::Matrix<T>& source) {
    runtime::matmul(d_weights[product.weight] + product.weight_offset(), product.depth,
                    d_target(call, gradients, product).transposed(), source, false);
  };
  for (const Product& product : plan.inputs) through(product, input);
  for (const Product& product : plan.stages) {
    through(product, {records + product.source, rows, product.depth, plan.record_width});
  }
  for (const Reduction& reduction : plan.reductions) {
    const auto [first, second] = reduction.destinations(d_weights);
    if (!first) continue;
    column_sums(reduction.summands(gradients, plan.gradient_width, records, plan.record_width),
                rows, reduction.count, first);
    if (!second) continue;
    check(cudaMemcpyAsync(second, first, reduction.count * sizeof(T), cudaMemcpyDeviceToDevice,
                          stream()));
  }
}

}  // namespace
}  // namespace torch_ext::cuda

namespace torch_ext::backend {

template <class Cell, class T>
void recurrent_backward(const Recurrence<Cell>& call, const RecurrentBackward<T>& io) {
  const Batch& batch = call.batch;
  const Plan& plan = call.plan;
  cuda::check_lengths(batch);
  const int64_t size = batch.rows * plan.gradient_width;
  const runtime::Buffer<T> gradients(call.directions * size);
  if (!batch.full()) cuda::zero(gradients.data(), call.directions * size);
  cuda::drive(cuda::BackwardPass<Cell>{{call}, io, gradients.data()});

  bool accumulate = false;
  for (int direction = 0; io.d_input.data && direction < call.directions; ++direction) {
    for (const Product& product : plan.inputs) {
      runtime::matmul(io.d_input.data, plan.input_size,
                      cuda::d_target<Cell, T>(call, gradients.data() + direction * size, product),
                      cuda::weight_of(call.cells[direction], product),
                      std::exchange(accumulate, true));
    }
  }
  if (!io.d_weights[0][kRecurrentWeight]) return;
  const cuda::LiveMatrix<T> input(batch, call.input, plan.input_size);
  for (int direction = 0; direction < call.directions; ++direction) {
    cuda::weight_gradients<Cell, T>(call, *input,
                                    call.saved + direction * batch.rows * plan.record_width,
                                    gradients.data() + direction * size, io.d_weights[direction]);
  }
}

#define TE_INSTANTIATE(Cell) \
  template void recurrent_backward(const Recurrence<Cell>&, const RecurrentBackward<Cell::Scalar>&);
TE_FOR_EACH_CELL(TE_INSTANTIATE)

}  // namespace torch_ext::backend
