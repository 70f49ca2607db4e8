// A driver fills a gradient row per step; GEMMs over all those rows then give the gradients of the
// input and the weights. Padded rows are zero on both sides of each.
#include <vector>

#include "cells/all.h"
#include "cuda/driver.h"
#include "cuda/sums.h"

namespace torch_ext::cuda {
namespace {

// A stage's source at every step, as its product took it.
template <class T>
Operand source_rows(const Loop<T>& loop, int direction, const Product& product, Format format,
                    Copies& copies) {
  const Recurrence<T>& call = loop.call;
  const int64_t rows = call.batch.rows, stride = call.plan.record_width;
  const T* source = call.saved + direction * rows * stride + product.source;
  if (!call.drops(product)) {
    return copies.converted({source, kFormatOf<T>, rows, product.depth, stride}, format);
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

// The terms of every reduction side by side, for one direction after the other.
template <class T>
struct ReductionTerms {
  FixedList<Reduction, kMaxReductions> reductions;
  const T *gradients, *records;
  int64_t rows, gradient_width, record_width, width;

  TE_DEVICE T operator()(int64_t row, int64_t column) const {
    const int direction = column >= width;
    // Without branches, so that the search moves out of the loop over the rows.
    int own = column - direction * width, from = 0, factor = kNone;
    unroll<kMaxReductions>([&](auto i) {
      const Reduction& reduction = reductions[i];
      const bool hit = own >= 0 && own < reduction.count;
      from = hit ? reduction.from + own : from;
      factor = hit && reduction.factor != kNone ? reduction.factor + own : factor;
      own -= reduction.count;
    });
    row += direction * rows;
    const T value = gradients[row * gradient_width + from];
    return factor == kNone ? value : value * records[row * record_width + factor];
  }
};

template <class T>
class Gradients {
 public:
  explicit Gradients(const BackwardLoop<T>& loop) : loop_(loop) {}

  void run() {
    const int64_t rows = call_.batch.rows;
    const Matrix all{loop_.gradients, kFormatOf<T>, call_.directions * rows,
                     plan_.sums_width + plan_.blank_width, plan_.gradient_width};
    d_targets_ = keep(copies_.converted(all, precision_.operand));
    std::vector<Matrix> weights, sources;
    for (int d = 0; d < call_.directions; ++d) {
      for (const Product& product : plan_.inputs) {
        if (!io_.d_input.data) break;
        weights.push_back(keep(copies_.converted(loop_.weight(d, product), precision_.operand)));
      }
      for (const Product& product : plan_.stages) {
        if (!io_.wants_weights) break;
        sources.push_back(keep(source_rows<T>(loop_, d, product, precision_.operand, copies_)));
      }
    }
    copies_.run();
    Results results;  // to be copied, once the products are done
    if (io_.d_input.data) of_input(weights.data(), results);
    if (io_.wants_weights) of_matrices(sources.data(), results), of_vectors(results);
    for (const auto& [to, from] : results) copies_.add(to, from);
    copies_.run();
  }

 private:
  using Results = std::vector<Copies::Copy>;

  Matrix keep(const Operand& operand) { return kept_.emplace_back(operand); }

  Matrix d_target(int direction, const Product& product) const {
    const int64_t rows = call_.batch.rows;
    return d_targets_.part({direction * rows, (direction + 1) * rows},
                           {product.target, product.target + product.width()});
  }

  Matrix stored(void* data, int64_t first, int64_t rows, int64_t columns) const {
    return {static_cast<char*>(data) + first * bytes_of(precision_.stored), precision_.stored, rows,
            columns, greater(1, columns)};
  }

  // Where the products put a result: a half type's comes by way of float32.
  Matrix unrounded(const Matrix& result, Results& results) {
    if (!is_half(result.format)) return result;
    const Matrix sums = keep(Operand(Format::kFloat32, result.rows, result.columns));
    results.push_back({result, sums});
    return sums;
  }

  // This one is as large as the input, and its sums are short, so it is rounded at once.
  void of_input(const Matrix* weights, Results& results) {
    Matrix d_input = stored(io_.d_input.data, 0, call_.batch.rows, plan_.input_size);
    if (d_input.format != precision_.operand) d_input = unrounded(d_input, results);
    bool accumulate = false;
    for (int d = 0; d < call_.directions; ++d) {
      for (const Product& product : plan_.inputs) {
        multiply(d_input, d_target(d, product), *weights++, std::exchange(accumulate, true));
      }
    }
  }

  void of_matrices(const Matrix* sources, Results& results) {
    const Operand input = live_rows(call_.batch, call_.input, plan_.input_size, precision_);
    for (int d = 0; d < call_.directions; ++d) {
      const auto through = [&](const Product& product, const Matrix& source) {
        const Matrix d_weight = stored(io_.d_weights[d][product.weight], product.weight_offset(),
                                       product.width(), product.depth);
        multiply(unrounded(d_weight, results), d_target(d, product).transposed(), source);
      };
      for (const Product& product : plan_.inputs) through(product, input);
      for (const Product& product : plan_.stages) through(product, *sources++);
    }
  }

  void of_vectors(Results& results) {
    ReductionTerms<T> terms{{},
                            loop_.gradients,
                            call_.saved,
                            call_.batch.rows,
                            plan_.gradient_width,
                            plan_.record_width,
                            0};
    const auto has = [&](int slot) { return slot != kNone && plan_.has(slot); };
    for (const Reduction& reduction : plan_.reductions) {
      if (!has(reduction.weight) && !has(reduction.twin)) continue;
      terms.reductions.add(reduction);
      terms.width += reduction.count;
    }
    const int64_t columns = call_.directions * terms.width;
    T* sums = static_cast<T*>(Operand::row(keep(Operand(kFormatOf<T>, 1, columns)), 0));
    column_sums(terms.rows, columns, columns, terms, sums);
    for (int d = 0; d < call_.directions; ++d) {
      for (const Reduction& reduction : terms.reductions) {
        for (const int slot : {reduction.weight, reduction.twin}) {
          if (!has(slot)) continue;
          results.push_back({stored(io_.d_weights[d][slot], reduction.first, 1, reduction.count),
                             matrix_at(sums, 1, reduction.count)});
        }
        sums += reduction.count;
      }
    }
  }

  const BackwardLoop<T>& loop_;
  const Recurrence<T>& call_ = loop_.call;
  const RecurrentBackward<T>& io_ = loop_.io;
  const Plan& plan_ = call_.plan;
  const Precision precision_ = gemm_precision(call_.precision);
  Copies copies_;
  std::vector<Operand> kept_;
  Matrix d_targets_{};
};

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
  if (io.d_input.data || io.wants_weights) cuda::Gradients<T>(loop).run();
}

TE_FOR_EACH_CELL(TE_INSTANTIATE_BACKWARD)

}  // namespace torch_ext::backend
