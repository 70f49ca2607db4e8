// A thread's backward walk: forward's loop with the transposed weights, and the stages in reverse.
#pragma once

#include "cuda/resident/thread.h"

namespace torch_ext::cuda::resident {

template <class Cell, bool kPlain>
class Backward : public Thread<Cell, BackwardWalk<float>, kPlain> {
  using Base = Thread<Cell, BackwardWalk<float>, kPlain>;
  using Base::call;
  using Base::layout;
  using Base::length;
  using Base::plan;
  using Base::unit;
  using Base::walk;

 public:
  TE_DEVICE explicit Backward(const Arguments<Cell, BackwardWalk<float>>& arguments)
      : Base{arguments} {}

  TE_DEVICE void run(int64_t job) {
    const Walker own = this->walker_of(job);
    const int end = this->start(own);
    if (length >= 0) {
      this->each_state([&](auto part) {
        unit.states[part] = walk.load_state(walk.io.d_final, own, part, unit.index);
      });
    }
    fetch(0, unit.values);
    if (kPlain) fetch(1, upcoming_);
    for (int visit = 0; visit < end; ++visit) {
      unit.live = visit < length;
      unit.exchange.change_mailbox();
      unsigned cut = 0;
#pragma unroll 1
      for (int stage = unit.plan.stages.size - 1; stage >= 0; --stage) {
        this->run_cell(stage);
        send(stage);
        if (stage == 0) cut = end_step(visit);
        float result[1];
        this->multiply(stage, visit, result);
        if (unit.live) deliver(stage, result[0] * this->dropout_at(stage));
      }
      if (!cut) continue;
      this->each_state([&](auto part) {
        unit.states[part] = walk.divert(this->walker_of(job), part, unit.index, unit.states[part]);
      });
    }
    if (length < 0) return;
    this->each_state([&](auto part) {
      walk.store_state(walk.io.d_initial, this->walker_of(job), part, unit.index,
                       unit.states[part]);
    });
  }

 private:
  TE_DEVICE void fetch(int visit, StepValues<Cell>& values) const {
    values = {};
    if (visit >= length) return;
    const int64_t step = this->step(visit);
    const float* record = this->rows().record[step];
    this->each_field(unit.plan.recorded, [&](auto field) {
      values.fields[field] = record[plan.offset[field] + unit.index];
    });
    if (unit.plan.has_scalars) {
      unroll<kMaxScalars>([&](auto i) { values.scalars[i] = record[plan.scalars + i]; });
    }
    this->each_state([&](auto part) {
      if (part >= unit.plan.outputs || !walk.io.d_outputs[part].data) return;
      values.d_outputs[part] =
          load_bits(this->rows().states[part][step], unit.index, call.precision.stored);
    });
    values.zoneout = this->zoneout_at(step);
  }

  TE_DEVICE void send(int stage) {
    const int first = plan.stages[stage].target - unit.index;
    if (unit.live) {
      unit.exchange.send(layout.links[stage], unit.row, [&](auto put) {
        this->template each_field<Cell::kHidden>(this->targets(stage), [&](auto field) {
          put(plan.offset[field] - first, unit.d(field));
        });
      });
    }
    unit.exchange.arrive();
  }

  // Puts the gradients away and reads ahead, while the group waits. Returns whether a cut follows.
  // Only a plain cell has the registers to read two steps ahead.
  TE_DEVICE unsigned end_step(int visit) {
    unsigned cut = 0;
    if (unit.live) {
      float* row = this->rows().gradient[this->step(visit)] + unit.index;
      this->each_field(unit.plan.differentiated,
                       [&](auto field) { row[plan.offset[field]] = unit.d(field); });
      cut = this->cut_before(visit);
    }
    unroll<kAllFields<Cell>>([&](auto field) { unit.set_d(field, 0); });  // frees the registers
    if (kPlain) unit.values = upcoming_;
    kPlain ? fetch(visit + 2, upcoming_) : fetch(visit + 1, unit.values);
    return cut;
  }

  TE_DEVICE void deliver(int stage, float d_source) {
    if (stage == 0) {
      unit.states[0] += d_source;
      return;
    }
    unroll<Cell::kHidden>([&](auto field) {
      const float before = unit.d(field);
      unit.set_d(field, field == plan.stages[stage].source_field ? d_source : before);
    });
  }

  StepValues<Cell> upcoming_;
};

}  // namespace torch_ext::cuda::resident
