// The backward time loop fills a gradient row per step, a span of steps at a time. Large products
// over a span's rows then add to the gradients of the input and the weights.
#include "cpu/flags.h"
#include "cpu/slice.h"
#include "cpu/span_products.h"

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
          {accumulates && !drops, /*word_step=*/0,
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
    StepRows<const char> d_outputs[kMaxStates];
    TE_UNROLL for (int part = 0; part < kMaxStates; ++part) {
      d_outputs[part] = this->state_rows(io_.d_outputs[part], part, t);
    }
    const auto zoneout = this->zoneout_rows(t);
    const T* const records = this->saved_record(t, 0);
    T* const gradients = gradient(span, t, 0);
    this->run_cell(t, stage, member, [&](int64_t rank, BackwardRow<T>& row) TE_LAMBDA {
      const int64_t b = schedule.sequence(rank);
      row.record = records + rank * plan.record_width;
      row.gradient = gradients + rank * gradients_.stride();
      row.carry = carry(rank);
      TE_UNROLL for (int part = 0; part < kMaxStates; ++part) {
        row.d_outputs[part] = d_outputs[part][b];
      }
      row.zoneout = zoneout[b];
    });
  }

  const Weights& weights_;
  const RecurrentBackward<T>& io_;
  const GradientRows<T>& gradients_;
  const int64_t carry_stride_;
  Scratch<T> carries_, undropped_;  // the second holds a product before dropout
};

}  // namespace

template <class T>
void backward_loop(const Recurrence<T>& call, CellSteps<BackwardRow<T>> cell,
                   const RecurrentBackward<T>& io) {
  const Schedule schedule(call.batch);
  const GradientRows<T> gradients(call.plan, call.directions, schedule);
  Slices<BackwardLoop<T>> loops(call, cell, schedule, io, gradients);
  const SpanProducts<T> products(call, schedule, gradients, io);
  for (int64_t round = 0; round < gradients.rounds(); ++round) {
    loops.run(round);
    products.add(round);
  }
}

#define TE_INSTANTIATE(T)                                                      \
  template void backward_loop(const Recurrence<T>&, CellSteps<BackwardRow<T>>, \
                              const RecurrentBackward<T>&);
TE_INSTANTIATE(float)
TE_INSTANTIATE(double)
#undef TE_INSTANTIATE

}  // namespace torch_ext::cpu
