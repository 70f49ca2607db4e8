// The backward time loop fills a gradient row per step; large products over those rows then give
// the gradients of the input and the weights.
#include <algorithm>

#include "cells/all.h"
#include "cpu/linear.h"
#include "cpu/padding.h"
#include "cpu/slice.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

template <class T>
class GradientRows {
 public:
  // The odd number of cache lines keeps consecutive rows out of each other's cache sets.
  GradientRows(const Plan& plan, int directions, int64_t rows)
      : rows_(rows),
        stride_((ceil_div(plan.gradient_width, kLine) | 1) * kLine),
        memory_(directions * rows * stride_) {}

  int64_t stride() const { return stride_; }
  T* row(int direction, int64_t index) const {
    return memory_.data() + (direction * rows_ + index) * stride_;
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);
  int64_t rows_, stride_;
  runtime::Buffer<T> memory_;
};

template <class Cell, class T = typename Cell::Scalar>
class BackwardLoop : Slice<Cell> {
  using Base = Slice<Cell>;
  using Base::alive, Base::call, Base::cell, Base::direction, Base::members, Base::plan,
      Base::ranks, Base::schedule, Base::steps, Base::time;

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
  void run(int index) {
    Team::Member self(this->team, index);
    int64_t pending_t = kNone;
    int pending_stage = 0;
    const auto catch_up = [&](int member) {
      pending_t == kNone ? start(member) : add_product(pending_t, pending_stage, member);
    };
    for (int64_t visit = steps - 1; visit >= 0; --visit) {
      const int64_t t = time(visit);
      for (int stage = plan.stages.size - 1; stage >= 0; --stage) {
        if (this->shares_rows()) self.phase(catch_up);
        self.phase([&](int member) {
          if (!this->shares_rows()) catch_up(member);
          apply_cell(t, stage, member);
        });
        pending_t = t;
        pending_stage = stage;
      }
    }
    self.phase([&](int member) {
      catch_up(member);
      for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
        this->store_state(io_.d_initial, carry(rank), rank, {member, members});
      }
    });
  }

 private:
  T* carry(int64_t rank) const { return carries_.data() + (rank - ranks.begin) * carry_stride_; }
  T* gradient(int64_t t, int64_t rank) const {
    return gradients_.row(direction, schedule.row(t, rank));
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

  void add_product(int64_t t, int stage, int member) const {
    const Product& product = plan.stages[stage];
    const Operand<T>& operand = operands_[member * plan.stages.size + stage];
    in_groups(alive(t), kRowBlock, [&](Range group) {
      const T* from[kRowBlock];
      T* to[kRowBlock];
      for (int i = 0; i < group.size(); ++i) {
        T* row = gradient(t, group.begin + i);
        from[i] = row + product.target;
        to[i] = stage == 0 ? carry(group.begin + i) : row + product.source;
      }
      multiply<T>(group.size(), {from}, operand, {to}, stage == 0);
      if (stage > 0 || !call.reset.data) return;
      for (int64_t rank = group.begin; rank < group.end; ++rank) {
        if (this->cut_before(t, rank)) this->load_state(carry(rank), {}, rank, {member, members});
      }
    });
  }

  __attribute__((noinline)) void apply_cell(int64_t t, int stage, int member) const {
    const auto make_row = [&](int64_t rank) {
      BackwardRow<T> row{this->saved_record(t, rank), gradient(t, rank), carry(rank), nullptr};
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

template <class T>
Tall<const T> d_target(const GradientRows<T>& gradients, int direction, const Product& product) {
  return field<T>(gradients.row(direction, 0), gradients.stride(), product.target, product.width());
}

template <class Cell, class T>
void input_gradient(const Recurrence<Cell>& call, const Schedule& schedule,
                    const GradientRows<T>& gradients, const Steps<T>& d_input) {
  clear_padding(call.batch, schedule.live_rows(), d_input, call.plan.input_size);
  const std::vector<T*> rows = schedule.addresses(call.batch, d_input);
  const Tall<T> result{[&](int64_t row) { return rows[row]; }, call.plan.input_size};
  bool accumulate = false;
  for (int direction = 0; direction < call.directions; ++direction) {
    for (const Product& product : call.plan.inputs) {
      const T* weight = call.cells[direction].weights[product.weight] + product.weight_offset();
      apply_transposed(schedule.live_rows(), d_target(gradients, direction, product), weight,
                       result, std::exchange(accumulate, true));
    }
  }
}

template <class Cell, class T>
void weight_gradients(const Recurrence<Cell>& call, const Schedule& schedule,
                      const GradientRows<T>& gradients, int direction, T* const* d_weights) {
  const Plan& plan = call.plan;
  const int64_t rows = schedule.live_rows();
  const T* records = call.saved + direction * call.batch.rows * plan.record_width;
  const auto through = [&](const Product& product, const Tall<const T>& source) {
    weight_gradient(rows, d_target(gradients, direction, product), source,
                    d_weights[product.weight] + product.weight_offset());
  };
  const std::vector<const T*> inputs = schedule.addresses(call.batch, call.input);
  for (const Product& product : plan.inputs) {
    through(product, {[&](int64_t row) { return inputs[row]; }, product.depth});
  }
  for (const Product& product : plan.stages) {
    through(product, field(records, plan.record_width, product.source, product.depth));
  }
  for (const Reduction& reduction : plan.reductions) {
    const auto [first, second] = reduction.destinations(d_weights);
    if (!first) continue;
    parallel_column_sums(reduction.summands(gradients.row(direction, 0), gradients.stride(),
                                            records, plan.record_width),
                         rows, reduction.count, first);
    if (second) std::copy_n(first, reduction.count, second);
  }
}

}  // namespace
}  // namespace torch_ext::cpu

namespace torch_ext::backend {

template <class Cell, class T>
void recurrent_backward(const Recurrence<Cell>& call, const RecurrentBackward<T>& io) {
  const cpu::Schedule schedule(call.batch);
  const cpu::GradientRows<T> gradients(call.plan, call.directions, schedule.live_rows());
  cpu::run_slices<cpu::BackwardLoop<Cell>>(call, schedule, io, gradients);
  if (io.d_input.data) cpu::input_gradient(call, schedule, gradients, io.d_input);
  if (!io.d_weights[0][kRecurrentWeight]) return;
  for (int direction = 0; direction < call.directions; ++direction) {
    cpu::weight_gradients(call, schedule, gradients, direction, io.d_weights[direction]);
  }
}

#define TE_INSTANTIATE(Cell) \
  template void recurrent_backward(const Recurrence<Cell>&, const RecurrentBackward<Cell::Scalar>&);
TE_FOR_EACH_CELL(TE_INSTANTIATE)

}  // namespace torch_ext::backend
