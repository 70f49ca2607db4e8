// The gradients of the input and the weights: large products over a span of gradient rows.
#pragma once

#include "core/recurrent.h"
#include "cpu/flags.h"
#include "cpu/gradient_rows.h"
#include "cpu/linear.h"
#include "cpu/padding.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {

template <class T>
class SpanProducts {
 public:
  SpanProducts(const Recurrence<T>& call, const Schedule& schedule,
               const GradientRows<T>& gradients, const RecurrentBackward<T>& io)
      : call_(call),
        plan_(call.plan),
        schedule_(schedule),
        gradients_(gradients),
        io_(io),
        input_(schedule.addresses(call.batch, typed<const T>(call.input))) {
    if (!io.d_input.data) return;
    clear_padding(call.batch, schedule.live_rows(), typed<T>(io.d_input), plan_.input_size);
    d_input_ = schedule.addresses(call.batch, typed<T>(io.d_input));
    const double size = double(call.directions) * plan_.sums_width * plan_.input_size;
    Jobs jobs(threads_for(size * sizeof(T), kByteGrain));
    weights_.reserve(call.directions * plan_.inputs.size);
    terms_.reserve(weights_.capacity());
    for (int direction = 0; direction < call.directions; ++direction) {
      for (const Product& product : plan_.inputs) {
        weights_.emplace_back(crew(jobs, direction), call.precision, schedule.live_rows(),
                              call.matrix(direction, product), product.width(), product.depth);
        terms_.push_back({d_target(direction, product), &weights_.back()});
      }
    }
    jobs.run();
  }

  // Once the time loops have filled this round's gradient rows.
  void add(int64_t round) const {
    Jobs jobs(threads(round));
    for (int direction = 0; io_.wants_weights && direction < call_.directions; ++direction) {
      add_matrices(crew(jobs, direction), direction, round);
      add_vectors(crew(jobs, direction), direction, round);
    }
    if (io_.d_input.data) add_input(jobs, round);
    jobs.run();
  }

 private:
  Crew crew(Jobs& jobs, int direction) const { return {jobs, direction, call_.directions}; }

  Range span(int direction, int64_t round) const {
    return gradients_.span(call_.reversed(direction), round);
  }

  Range rows(int direction, int64_t round) const {
    const Range steps = span(direction, round);
    return {schedule_.row(steps.begin, 0), schedule_.row(steps.end, 0)};
  }

  int threads(int64_t round) const {
    int64_t depth = plan_.input_size * (io_.wants_weights + !!io_.d_input.data);
    if (io_.wants_weights) depth += plan_.stages[0].depth;
    return threads_for_product(operand_format<T>(call_.precision), rows(0, round).size() + 2,
                               call_.directions * plan_.sums_width, depth);
  }

  const T* records(int direction, Range rows) const {
    return call_.saved + (direction * call_.batch.rows + rows.begin) * plan_.record_width;
  }

  static RowMatrix<const T> field(const T* first, int64_t stride, int64_t width) {
    return {[=](int64_t row) { return first + row * stride; }, width};
  }

  RowMatrix<const T> d_target(int direction, const Product& product) const {
    return field(gradients_.row(direction, 0) + product.target, gradients_.stride(),
                 product.width());
  }

  // Two directions meet in the middle; from there each adds to what the other has written.
  void add_input(Jobs& jobs, int64_t round) const {
    const bool is_pair = call_.directions == 2;
    const int crews = is_pair && 2 * round + 1 != gradients_.rounds() ? 2 : 1;
    const int count = terms_.size() / crews;
    for (int direction = 0; direction < crews; ++direction) {
      const Range own = rows(direction, round);
      T* const* const d_input = d_input_.data() + own.begin;
      input_gradient<T>({jobs, direction, crews}, own.size(), &terms_[direction * count], count,
                        {[=](int64_t row) { return d_input[row]; }, plan_.input_size},
                        is_pair && 2 * round >= gradients_.rounds());
    }
  }

  void add_matrices(Crew crew, int direction, int64_t round) const {
    const Range own = rows(direction, round);
    const auto through = [&](const Product& product, const RowMatrix<const T>& source) {
      T* const d_weight = static_cast<T*>(io_.d_weights[direction][product.weight]);
      weight_gradient(crew, call_.precision, own.size(), d_target(direction, product), source,
                      d_weight + product.weight_offset(), round > 0);
    };
    const T* const* const input = input_.data() + own.begin;
    for (const Product& product : plan_.inputs) {
      through(product, {[=](int64_t row) { return input[row]; }, product.depth});
    }
    for (const Product& product : plan_.stages) {
      const RowMatrix<const T> source =
          field(records(direction, own) + product.source, plan_.record_width, product.depth);
      through(product, call_.drops(product) ? dropped(source, direction, round) : source);
    }
  }

  // Forward does not save what dropout leaves of a source.
  RowMatrix<const T> dropped(const RowMatrix<const T>& source, int direction, int64_t round) const {
    const int64_t width = source.width;
    const Range steps = span(direction, round);
    const FlushDenormals flush;
    const Scratch<T> copy(rows(direction, round).size() * width);
    for (int64_t t = steps.begin, row = 0; t < steps.end; ++t) {
      for (int64_t rank = 0; rank < schedule_.alive(t, {0, call_.batch.size}).end; ++rank, ++row) {
        drop(copy.data() + row * width, source.row(row),
             call_.dropout_row(direction, schedule_.sequence(rank)), call_.dropout_scale,
             {0, width});
      }
    }
    return {[=](int64_t row) { return copy.data() + row * width; }, width};
  }

  void add_vectors(Crew crew, int direction, int64_t round) const {
    const Range own = rows(direction, round);
    for (const Reduction& reduction : plan_.reductions) {
      const std::pair<T*, T*> to = reduction.destinations<T>(io_.d_weights[direction]);
      if (!to.first) continue;
      const Summands<T> terms =
          reduction.summands(gradients_.row(direction, 0), gradients_.stride(),
                             records(direction, own), plan_.record_width);
      const Scratch<T> sums(reduction.count);
      crew.share(reduction.count, kLine<T>, [=](Range units) {
        own.size() ? column_sums(terms, {0, own.size()}, units, sums.data())
                   : zero(sums.data(), units);
        each_vector<T>(units, [&](auto at) TE_LAMBDA {
          const Vec<T> sum = at.load(sums.data());
          at.store(to.first, round > 0 ? at.load(to.first) + sum : sum);
          if (to.second) at.store(to.second, at.load(to.first));
        });
      });
    }
  }

  const Recurrence<T>& call_;
  const Plan& plan_;
  const Schedule& schedule_;
  const GradientRows<T>& gradients_;
  const RecurrentBackward<T>& io_;
  const std::vector<const T*> input_;
  std::vector<T*> d_input_;
  std::vector<Transposed<T>> weights_;
  std::vector<GradientTerm<T>> terms_;  // by direction, then by input product
};

}  // namespace torch_ext::cpu
