// One GEMM projects the whole input into the records; then a driver walks the steps.
#include "cells/all.h"
#include "cuda/driver.h"

namespace torch_ext::backend {

template <class Cell, class T>
void recurrent_forward(const Recurrence<Cell>& call, const RecurrentForward<T>& io) {
  const Batch& batch = call.batch;
  const Plan& plan = call.plan;
  cuda::check_lengths(batch);
  const int64_t size = batch.rows * plan.record_width;
  const runtime::Buffer<T> scratch(call.saved ? 0 : call.directions * size);
  T* records = call.saved ? call.saved : scratch.data();
  // This clears the blank targets, and the padded rows that backward's GEMMs read.
  cuda::zero(records, call.directions * size);
  if (io.output.data && !batch.full()) {
    cuda::zero(io.output.data, batch.rows * call.directions * plan.outputs);
  }
  const cuda::LiveMatrix<T> input(batch, call.input, plan.input_size);
  for (int direction = 0; direction < call.directions; ++direction) {
    for (const Product& product : plan.inputs) {
      runtime::matmul(records + direction * size + product.target, plan.record_width, *input,
                      cuda::weight_of(call.cells[direction], product).transposed(), false);
    }
  }
  cuda::drive(cuda::ForwardPass<Cell>{{call}, io, records});
}

#define TE_INSTANTIATE(Cell) \
  template void recurrent_forward(const Recurrence<Cell>&, const RecurrentForward<Cell::Scalar>&);
TE_FOR_EACH_CELL(TE_INSTANTIATE)

}  // namespace torch_ext::backend
