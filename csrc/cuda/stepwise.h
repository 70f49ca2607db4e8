// The driver for any size: per stage of a step, a GEMM for each direction and one fused kernel.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/passes.h"
#include "cuda/plain_step.h"

namespace torch_ext::cuda {

// Takes the last GEMM's result in, runs the cell, and sets the next GEMM's operand out.
template <class Pass, class T = typename Pass::Scalar>
struct PointwiseKernel {
  Pass pass;
  StepBuffers buffers;
  int64_t step;
  int index;

  TE_DEVICE void operator()() const {
    const SequenceThreads threads(pass.call.batch, 1);
    if (step > threads.length) return;
    const auto row_of = [&](const Matrix& matrix) {
      return buffers.row(matrix, pass.call.batch, threads);
    };
    T* row = static_cast<T*>(row_of(buffers.work));
    if (pass.has(threads, index ? step : step - 1)) {
      const Gemm gemm = pass.gemm(threads.direction, (index ? index : pass.stages()) - 1);
      const T* sums = static_cast<T*>(row_of(buffers.results));
      threads.each(gemm.matrix.columns,
                   [&](int i) { pass.deliver(threads, gemm, row, i, sums[i]); });
    }
    __syncthreads();
    pass.pointwise(threads, row, step, index);
    __syncthreads();
    if (!pass.has(threads, step)) return;
    const Gemm gemm = pass.gemm(threads.direction, index);
    threads.each(gemm.matrix.rows, [&](int k) {
      store_as(row_of(buffers.sources), k, buffers.sources.format,
               pass.source(threads, gemm, row, k));
    });
  }
};

// One stage's GEMM in one direction, prepared again only when fewer sequences are left.
class PreparedGemm {
 public:
  PreparedGemm(const Matrix& matrix, const Matrix& sources, const Matrix& results,
               int64_t first_row)
      : transposed_(matrix.column_stride != 1),
        weight_(converted(transposed_ ? matrix.transposed() : matrix, sources.format)),
        sources_(sources),
        results_(results),
        first_row_(first_row) {}

  void run(int64_t rows) {
    if (std::exchange(rows_, rows) != rows) {
      const Matrix weight = transposed_ ? weight_.transposed() : weight_;
      const Range own{first_row_, first_row_ + rows};
      run_ = runtime::prepare_product(results_.part(own, {0, weight.columns}),
                                      sources_.part(own, {0, weight.rows}), weight);
    }
    run_();
  }

 private:
  bool transposed_;
  Operand weight_;
  Matrix sources_, results_;
  int64_t first_row_, rows_ = -1;
  std::function<void()> run_;
};

// A rough model of a step: the host's launches, or else the products and the rows' memory traffic.
inline double stepwise_microseconds(const Recurrence<float>& call) {
  constexpr double kPerLaunch = 10, kBytesPerProcessor = 20e3;  // the last in a microsecond
  const Format operand = call.precision.operand;
  const double rate = is_half(operand) ? 1.5e6 : operand == Format::kFloat32 ? 0.15e6 : 0.75e6;
  double sequence = 6.0 * call.plan.record_width * sizeof(float) / kBytesPerProcessor;
  for (const Product& product : call.plan.stages)
    sequence += product.width() * (product.depth / rate);
  // A block takes a few microseconds however short its row is, and a processor runs a few at once.
  sequence = std::max(sequence, 1.0);
  return std::max(kPerLaunch * call.plan.stages.size * (1 + call.directions),
                  sequence * call.directions * call.batch.size / processors());
}

template <class Pass>
void launch_pointwise(const Pass& pass, const StepBuffers& buffers, int64_t step, int index) {
  const Batch& batch = pass.call.batch;
  if constexpr (sizeof(typename Pass::Scalar) == 4) {
    if (is_plain(pass.call, pass.cells)) {
      const PlainStep<typename Pass::OwnCell, typename Pass::OwnLoop> kernel{
          pass, {pass.cells[0], pass.cells[1]}, buffers, step};
      return launch(batch.size * kernel.blocks_per_sequence(), pass.call.directions, 0, kernel);
    }
  }
  launch(batch.size, pass.call.directions, 0, PointwiseKernel<Pass>{pass, buffers, step, index});
}

template <class Pass, class T = typename Pass::Scalar>
void run_stepwise(const Pass& pass) {
  const Batch& batch = pass.call.batch;
  const int directions = pass.call.directions;
  const int64_t rows = directions * batch.size;
  int64_t deepest = 0, widest = 0;
  for (int index = 0; index < pass.stages(); ++index) {
    deepest = greater(deepest, pass.gemm(0, index).matrix.rows);
    widest = greater(widest, pass.gemm(0, index).matrix.columns);
  }
  const Operand work(kFormatOf<T>, rows, pass.work_width()), results(kFormatOf<T>, rows, widest);
  const Operand sources(gemm_precision(pass.call.precision).operand, rows, deepest);
  // The GEMMs may read idle rows.
  zero(static_cast<char*>(Operand::row(sources, 0)),
       rows * sources.row_stride * bytes_of(sources.format));
  std::vector<PreparedGemm> products;
  for (int index = 0; index < pass.stages(); ++index) {
    for (int d = 0; d < directions; ++d) {
      products.emplace_back(pass.gemm(d, index).matrix, sources, results, d * batch.size);
    }
  }

  // Where the host has the lengths, the rows go longest first and only the live ones are
  // multiplied.
  std::vector<int64_t> lengths(batch.host_lengths,
                               batch.host_lengths + (batch.host_lengths ? batch.size : 0));
  const bool sorted = std::is_sorted(lengths.rbegin(), lengths.rend());
  const runtime::Buffer<int64_t> ranks =
      sorted ? runtime::Buffer<int64_t>(0) : rank_by_length(batch);
  std::sort(lengths.rbegin(), lengths.rend());

  const StepBuffers buffers{work, sources, results, ranks.data()};
  const int64_t last = pass.steps.end < batch.steps ? pass.steps.end : longest_length(batch);
  int64_t live = batch.size;
  for (int64_t step = pass.steps.begin;; ++step) {
    while (!lengths.empty() && live > 0 && lengths[live - 1] <= step) --live;
    for (int index = 0; index < pass.stages(); ++index) {
      launch_pointwise(pass, buffers, step, index);
      if (step >= last) return;
      for (int d = 0; d < directions; ++d) products[index * directions + d].run(live);
    }
  }
}

}  // namespace torch_ext::cuda
