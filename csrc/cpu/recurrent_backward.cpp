// The backward time loop fills a gradient row per step, a span of steps at a time. Large products
// over a span's rows then add to the gradients of the input and the weights.
#include <algorithm>

#include "cpu/flags.h"
#include "cpu/gradient_rows.h"
#include "cpu/linear.h"
#include "cpu/padding.h"
#include "cpu/slice.h"
#include "cpu/sums.h"

namespace torch_ext::cpu {
namespace {

template <class T>
class BackwardLoop : Slice<T, BackwardRow<T>> {
  using Base = Slice<T, BackwardRow<T>>;
  using Base::alive, Base::call, Base::direction, Base::members, Base::plan, Base::ranks,
      Base::schedule, Base::reversed, Base::steps;

 public:
  using Weights = BackwardWeights<T>;

  BackwardLoop(const Recurrence<T>& call, CellSteps<BackwardRow<T>> cell, const Schedule& schedule,
               int direction, Range ranks, int members, const Weights& weights,
               const RecurrentBackward<T>& io, const GradientRows<T>& gradients)
      : Base(call, cell, schedule, direction, ranks, members),
        weights_(weights),
        io_(io),
        gradients_(gradients),
        carry_stride_(round_up(plan.state_size, 64 / sizeof(T))),
        carries_(ranks.size() * carry_stride_),
        undropped_(call.dropout ? ranks.size() * carry_stride_ : 0) {}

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
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      this->load_state(carry(rank), io_.d_final, rank, {member, members});
      this->store_state(io_.d_restart, nullptr, rank, {member, members});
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
    const Operand<T>& operand = weights_.operand(member, stage);
    const Share share{member, members};
    const bool drops = call.drops(product), accumulates = stage == 0;
    const auto destination = [&](int64_t rank) {
      return stage == 0 ? carry(rank) : gradient(span, t, rank) + product.source;
    };
    in_groups(alive(t), kRowBlock, [&](Range group) {
      const T* from[kRowBlock];
      T* to[kRowBlock];
      for (int i = 0; i < group.size(); ++i) {
        const int64_t rank = group.begin + i;
        from[i] = gradient(span, t, rank) + product.target;
        to[i] =
            drops ? undropped_.data() + (rank - ranks.begin) * carry_stride_ : destination(rank);
      }
      this->fetch_shared(from, group.size(), product.width());
      multiply<T>(
          group.size(), {from}, operand, {to},
          {accumulates && !drops, /*packed_rows=*/false,
           stage == 0 ? following_records(t, group) : Upcoming<T>{}, /*backwards=*/t % 2 == 0});
      for (int i = 0; drops && i < group.size(); ++i) {
        drop(destination(group.begin + i), to[i], this->dropout_row(group.begin + i),
             call.dropout_scale, share.units<T>(product.depth), accumulates);
      }
      if (stage > 0 || !call.reset.data) return;
      for (int64_t rank = group.begin; rank < group.end; ++rank) {
        if (this->cut_before(t, rank)) divert_carry(rank, share);
      }
    });
  }

  // At a cut, the gradient goes to the reset state and no further back.
  void divert_carry(int64_t rank, Share share) const {
    this->each_state(io_.d_restart, rank, share, [&](T* d_restart, int start, Range units) {
      T* own = carry(rank) + start;
      each_vector<T>(units, [&](auto at) TE_LAMBDA {
        if (d_restart) at.store(d_restart, at.load(d_restart) + at.load(own));
        at.store(own, Vec<T>{});
      });
    });
  }

  __attribute__((noinline)) void apply_cell(int64_t t, int stage, Range span, int member) const {
    this->run_cell(t, stage, member, [&](int64_t rank, BackwardRow<T>& row) TE_LAMBDA {
      const int64_t b = schedule.sequence(rank);
      row.record = this->saved_record(t, rank);
      row.gradient = gradient(span, t, rank);
      row.carry = carry(rank);
      TE_UNROLL for (int part = 0; part < kMaxStates; ++part) {
        row.d_outputs[part] = call.step_row(io_.d_outputs[part], part, direction, b, t);
      }
      row.zoneout = call.zoneout_row(direction, b, t);
    });
  }

  const Weights& weights_;
  const RecurrentBackward<T>& io_;
  const GradientRows<T>& gradients_;
  const int64_t carry_stride_;
  Scratch<T> carries_, undropped_;  // the second holds a product before dropout
};

template <class T>
RowMatrix<const T> field(const T* first_row, int64_t stride, int64_t offset, int64_t width) {
  return {[=](int64_t row) { return first_row + row * stride + offset; }, width};
}

// The products over one direction's span of gradient rows.
template <class T>
struct SpanProducts {
  const Recurrence<T>& call;
  const Schedule& schedule;
  const GradientRows<T>& gradients;
  int direction;
  Range span;
  Range rows{schedule.row(span.begin, 0), schedule.row(span.end, 0)};

  RowMatrix<const T> d_target(const Product& product) const {
    return field<T>(gradients.row(direction, 0), gradients.stride(), product.target,
                    product.width());
  }

  void input_gradient(const std::vector<T*>& d_input, bool accumulate) const {
    const RowMatrix<T> result{[&](int64_t row) { return d_input[rows.begin + row]; },
                              call.plan.input_size};
    for (const Product& product : call.plan.inputs) {
      const T* weight = static_cast<const T*>(call.matrix(direction, product));
      apply_transposed(call.precision, rows.size(), d_target(product), weight, result,
                       std::exchange(accumulate, true));
    }
  }

  // Forward does not save what dropout leaves of a source.
  RowMatrix<const T> dropped(const RowMatrix<const T>& source) const {
    const int64_t width = source.width;
    const Scratch<T> copy(rows.size() * width);
    for (int64_t t = span.begin, row = 0; t < span.end; ++t) {
      for (int64_t rank = 0; rank < schedule.alive(t, {0, call.batch.size}).end; ++rank, ++row) {
        drop(copy.data() + row * width, source.row(row),
             call.dropout_row(direction, schedule.sequence(rank)), call.dropout_scale, {0, width});
      }
    }
    return {[=](int64_t row) { return copy.data() + row * width; }, width};
  }

  void weight_gradients(const std::vector<const T*>& input, void* const* d_weights,
                        bool accumulate) const {
    const Plan& plan = call.plan;
    const T* records = call.saved + (direction * call.batch.rows + rows.begin) * plan.record_width;
    const auto through = [&](const Product& product, const RowMatrix<const T>& source) {
      weight_gradient(call.precision, rows.size(), d_target(product), source,
                      static_cast<T*>(d_weights[product.weight]) + product.weight_offset(),
                      accumulate);
    };
    for (const Product& product : plan.inputs) {
      through(product, {[&](int64_t row) { return input[rows.begin + row]; }, product.depth});
    }
    for (const Product& product : plan.stages) {
      const RowMatrix<const T> source =
          field(records, plan.record_width, product.source, product.depth);
      through(product, call.drops(product) ? dropped(source) : source);
    }
    for (const Reduction& reduction : plan.reductions) {
      const auto [first, second] = reduction.destinations<T>(d_weights);
      if (!first) continue;
      const Scratch<T> sums(reduction.count);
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

template <class T>
void backward_loop(const Recurrence<T>& call, CellSteps<BackwardRow<T>> cell,
                   const RecurrentBackward<T>& io) {
  const Schedule schedule(call.batch);
  const GradientRows<T> gradients(call.plan, call.directions, schedule);
  Slices<BackwardLoop<T>> loops(call, cell, schedule, io, gradients);
  clear_padding(call.batch, schedule.live_rows(), typed<T>(io.d_input), call.plan.input_size);
  const auto input = schedule.addresses(call.batch, typed<const T>(call.input));
  const auto d_input =
      io.d_input.data ? schedule.addresses(call.batch, typed<T>(io.d_input)) : std::vector<T*>{};
  for (int64_t round = 0; round < gradients.rounds(); ++round) {
    loops.run(round);
    for (int direction = 0; direction < call.directions; ++direction) {
      const SpanProducts<T> products{call, schedule, gradients, direction,
                                     gradients.span(call.reversed(direction), round)};
      // Two directions meet in the middle; from there each adds to what the other has written.
      const bool met = call.directions == 2 && 2 * round + direction >= gradients.rounds();
      if (io.d_input.data) products.input_gradient(d_input, met);
      if (io.wants_weights) products.weight_gradients(input, io.d_weights[direction], round > 0);
    }
  }
}

#define TE_INSTANTIATE(T)                                                      \
  template void backward_loop(const Recurrence<T>&, CellSteps<BackwardRow<T>>, \
                              const RecurrentBackward<T>&);
TE_INSTANTIATE(float)
TE_INSTANTIATE(double)
#undef TE_INSTANTIATE

}  // namespace torch_ext::cpu
