// The backward time loop fills a gradient row per step, a span of steps at a time. Large products
// over a span's rows then add to the gradients of the input and the weights.
#include <algorithm>

#include "cells/all.h"
#include "cpu/gradient_rows.h"
#include "cpu/linear.h"
#include "cpu/padding.h"
#include "cpu/slice.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

template <class Cell, class T = typename Cell::Scalar>
class BackwardLoop : Slice<Cell> {
  using Base = Slice<Cell>;
  using Base::alive, Base::call, Base::cell, Base::direction, Base::members, Base::plan,
      Base::ranks, Base::schedule, Base::reversed, Base::steps;

 public:
  BackwardLoop(const Recurrence<Cell>& call, const Schedule& schedule, int direction, Range ranks,
               int members, const RecurrentBackward<T>& io, const GradientRows<T>& gradients)
      : Base(call, schedule, direction, ranks, members),
        io_(io),
        gradients_(gradients),
        carry_stride_(round_up(plan.state_width(), 64 / sizeof(T))),
        carries_(ranks.size() * carry_stride_) {
    for (int member = 0; member < members; ++member) {
      for (const Product& product : plan.stages) {
        const Range units = Share{member, members}.template units<T>(product.depth);
        const Columns<T> columns(1, product.depth, units);
        packed_.emplace_back(columns.packed_size(product.width()));
        operands_.push_back({columns, product.width(), packed_.back().data(), true});
      }
    }
  }

  // A product needs every member's gradients, while the cell work after it needs only the member's
  // own part of that product. So a phase is a product and then the next piece of cell work.
  void run(Team::Member& self, int64_t round) {
    const Range span = gradients_.span(reversed(), round);
    const Range times{span.begin, lesser(span.end, steps)};
    int64_t pending_t = kNone;
    int pending_stage = 0;
    const auto catch_up = [&](int member) {
      if (pending_t != kNone) return add_product(pending_t, pending_stage, span, member);
      if (round == 0) start(member);
    };
    for (int64_t i = 0; i < times.size(); ++i) {
      const int64_t t = reversed() ? times.begin + i : times.end - 1 - i;
      for (int stage = plan.stages.size - 1; stage >= 0; --stage) {
        if (this->shares_rows()) self.phase(catch_up);
        self.phase([&](int member) {
          if (!this->shares_rows()) catch_up(member);
          apply_cell(t, stage, span, member);
        });
        pending_t = t;
        pending_stage = stage;
      }
    }
    self.phase([&](int member) {
      catch_up(member);
      if (round + 1 < gradients_.rounds()) return;
      for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
        this->store_state(io_.d_initial, carry(rank), rank, {member, members});
      }
    });
  }

 private:
  T* carry(int64_t rank) const { return carries_.data() + (rank - ranks.begin) * carry_stride_; }
  T* gradient(Range span, int64_t t, int64_t rank) const {
    return gradients_.row(direction, schedule.row(t, rank) - schedule.row(span.begin, 0));
  }

  void start(int member) const {
    for (int stage = 0; stage < plan.stages.size; ++stage) {
      const Product& product = plan.stages[stage];
      const int index = member * plan.stages.size + stage;
      const Columns<T>& columns = operands_[index].columns;
      const T* weight = cell.weights[product.weight] + product.weight_offset();
      pack_rows(packed_[index].data(), columns, {0, columns.strips()}, product.width(),
                [&](int64_t k) { return weight + k * product.depth; });
    }
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      this->load_state(carry(rank), io_.d_final, rank, {member, members});
    }
  }

  // They were written a whole pass ago, so they have left the cache.
  Upcoming<T> following_records(int64_t t, Range group) const {
    const int64_t next = reversed() ? t + 1 : t - 1;
    if (next < 0 || next >= steps || members > 1) return {};
    return {this->saved_record(next, group.begin),
            schedule.alive(next, group).size() * plan.record_width};
  }

  void add_product(int64_t t, int stage, Range span, int member) const {
    const Product& product = plan.stages[stage];
    const Operand<T>& operand = operands_[member * plan.stages.size + stage];
    in_groups(alive(t), kRowBlock, [&](Range group) {
      const T* from[kRowBlock];
      T* to[kRowBlock];
      for (int i = 0; i < group.size(); ++i) {
        T* row = gradient(span, t, group.begin + i);
        from[i] = row + product.target;
        to[i] = stage == 0 ? carry(group.begin + i) : row + product.source;
      }
      multiply<T>(group.size(), {from}, operand, {to}, stage == 0, 1,
                  stage == 0 ? following_records(t, group) : Upcoming<T>{});
      if (stage > 0 || !call.reset.data) return;
      for (int64_t rank = group.begin; rank < group.end; ++rank) {
        if (this->cut_before(t, rank)) this->load_state(carry(rank), {}, rank, {member, members});
      }
    });
  }

  __attribute__((noinline)) void apply_cell(int64_t t, int stage, Range span, int member) const {
    const auto make_row = [&](int64_t rank) {
      BackwardRow<T> row{this->saved_record(t, rank), gradient(span, t, rank), carry(rank),
                         nullptr};
      if (io_.d_output.data) {
        row.d_output =
            call.batch.at(io_.d_output, schedule.sequence(rank), t) + direction * plan.outputs;
      }
      return row;
    };
    const Cell local = cell;
    this->run_cell(t, member, make_row,
                   [&](const auto& rows) TE_LAMBDA { local.backward(stage, rows); });
  }

  const RecurrentBackward<T>& io_;
  const GradientRows<T>& gradients_;
  const int64_t carry_stride_;
  runtime::Buffer<T> carries_;
  std::vector<runtime::Buffer<T>> packed_;  // by member, then stage
  std::vector<Operand<T>> operands_;
};

template <class T>
Tall<const T> field(const T* first_row, int64_t stride, int64_t offset, int64_t width) {
  return {[=](int64_t row) { return first_row + row * stride + offset; }, width};
}

// The products over one direction's span of gradient rows.
template <class Cell, class T = typename Cell::Scalar>
struct SpanProducts {
  const Recurrence<Cell>& call;
  const GradientRows<T>& gradients;
  int direction;
  Range rows;  // in the schedule's order

  Tall<const T> d_target(const Product& product) const {
    return field<T>(gradients.row(direction, 0), gradients.stride(), product.target,
                    product.width());
  }

  void input_gradient(const std::vector<T*>& d_input, bool accumulate) const {
    const Tall<T> result{[&](int64_t row) { return d_input[rows.begin + row]; },
                         call.plan.input_size};
    for (const Product& product : call.plan.inputs) {
      const T* weight = call.cells[direction].weights[product.weight] + product.weight_offset();
      apply_transposed(rows.size(), d_target(product), weight, result,
                       std::exchange(accumulate, true));
    }
  }

  void weight_gradients(const std::vector<const T*>& input, T* const* d_weights,
                        bool accumulate) const {
    const Plan& plan = call.plan;
    const T* records = call.saved + (direction * call.batch.rows + rows.begin) * plan.record_width;
    const auto through = [&](const Product& product, const Tall<const T>& source) {
      weight_gradient(rows.size(), d_target(product), source,
                      d_weights[product.weight] + product.weight_offset(), accumulate);
    };
    for (const Product& product : plan.inputs) {
      through(product, {[&](int64_t row) { return input[rows.begin + row]; }, product.depth});
    }
    for (const Product& product : plan.stages) {
      through(product, field(records, plan.record_width, product.source, product.depth));
    }
    for (const Reduction& reduction : plan.reductions) {
      const auto [first, second] = reduction.destinations(d_weights);
      if (!first) continue;
      const runtime::Buffer<T> sums(reduction.count);
      parallel_column_sums(reduction.summands(gradients.row(direction, 0), gradients.stride(),
                                              records, plan.record_width),
                           rows.size(), reduction.count, sums.data());
      for (int i = 0; i < reduction.count; ++i) {
        first[i] = accumulate ? first[i] + sums.data()[i] : sums.data()[i];
      }
      if (second) std::copy_n(first, reduction.count, second);
    }
  }
};

}  // namespace
}  // namespace torch_ext::cpu

namespace torch_ext::backend {

template <class Cell, class T>
void recurrent_backward(const Recurrence<Cell>& call, const RecurrentBackward<T>& io) {
  const cpu::Schedule schedule(call.batch);
  const cpu::GradientRows<T> gradients(call.plan, call.directions, schedule);
  cpu::Slices<cpu::BackwardLoop<Cell>> loops(call, schedule, io, gradients);
  cpu::clear_padding(call.batch, schedule.live_rows(), io.d_input, call.plan.input_size);
  const auto input = schedule.addresses(call.batch, call.input);
  const auto d_input =
      io.d_input.data ? schedule.addresses(call.batch, io.d_input) : std::vector<T*>{};
  for (int64_t round = 0; round < gradients.rounds(); ++round) {
    loops.run(round);
    for (int direction = 0; direction < call.directions; ++direction) {
      const Range span = gradients.span(call.reversed(direction), round);
      const cpu::SpanProducts<Cell> products{
          call, gradients, direction, {schedule.row(span.begin, 0), schedule.row(span.end, 0)}};
      // Two directions meet in the middle; from there each adds to what the other has written.
      const bool met = call.directions == 2 && 2 * round + direction >= gradients.rounds();
      if (io.d_input.data) products.input_gradient(d_input, met);
      if (io.d_weights[0][kRecurrentWeight]) {
        products.weight_gradients(input, io.d_weights[direction], round > 0);
      }
    }
  }
}

#define TE_INSTANTIATE(Cell) \
  template void recurrent_backward(const Recurrence<Cell>&, const RecurrentBackward<Cell::Scalar>&);
TE_FOR_EACH_CELL(TE_INSTANTIATE)

}  // namespace torch_ext::backend
