// A thread's backward loop: forward's loop with the transposed weights, and the stages in reverse.
#pragma once

#include "cuda/resident/thread.h"

namespace torch_ext::cuda::resident {

template <class Cell, bool kPlain>
class Backward : public Thread<Cell, BackwardLoop<float>, kPlain> {
  using Base = Thread<Cell, BackwardLoop<float>, kPlain>;
  using Base::call;
  using Base::layout;
  using Base::length;
  using Base::loop;
  using Base::plan;
  using Base::unit;

 public:
  TE_DEVICE explicit Backward(const Arguments<Cell, BackwardLoop<float>>& arguments)
      : Base{arguments} {}

  TE_DEVICE void run(int64_t job) {
    const Sequence own = this->sequence_of(job);
    const int end = this->start(own);
    if (length >= 0) {
      this->each_state([&](auto part) {
        unit.states[part] = loop.load_state(loop.io.d_final, own, part, unit.index);
      });
    }
    fetch(0, unit.values);
    if (kPlain) fetch(1, upcoming_);
    for (int step = 0; step < end; ++step) {
      unit.live = step < length;
      unit.exchange.change_mailbox();
      unsigned cut = 0;
#pragma unroll 1
      for (int stage = unit.plan.stages.size - 1; stage >= 0; --stage) {
        this->run_cell(stage);
        send(stage);
        if (stage == 0) cut = end_step(step);
        float result[1];
        this->multiply(stage, step, result);
        if (unit.live) deliver(stage, result[0] * this->dropout_at(stage));
      }
      if (!cut) continue;
      this->each_state([&](auto part) {
        unit.states[part] =
            loop.divert(this->sequence_of(job), part, unit.index, unit.states[part]);
      });
    }
    if (length < 0) return;
    this->each_state([&](auto part) {
      loop.store_state(loop.io.d_initial, this->sequence_of(job), part, unit.index,
                       unit.states[part]);
    });
  }

 private:
  TE_DEVICE void fetch(int step, StepValues<Cell>& values) const {
    values = {};
    if (step >= length) return;
    const int64_t index = this->index(step);
    const float* record = this->rows().record[index];
    this->each_field(unit.plan.recorded, [&](auto field) {
      values.fields[field] = record[plan.offset[field] + unit.index];
    });
    if (unit.plan.has_scalars) {
      unroll<kMaxScalars>([&](auto i) { values.scalars[i] = record[plan.scalars + i]; });
    }
    this->each_state([&](auto part) {
      if (part >= unit.plan.outputs || !loop.io.d_outputs[part].data) return;
      values.d_outputs[part] =
          load_bits(this->rows().states[part][index], unit.index, call.precision.stored);
    });
    values.zoneout = this->zoneout_at(index);
  }

  TE_DEVICE void send(int stage) {
    const int first = plan.stages[stage].target - unit.index;
    if (unit.live) {
      unit.exchange.send(layout.stages[stage], unit.row, [&](auto put) {
        this->template each_field<Cell::kHidden>(this->targets(stage), [&](auto field) {
          put(plan.offset[field] - first, unit.d(field));
        });
      });
    }
    unit.exchange.arrive();
  }

  // Puts the gradients away and reads ahead, while the group waits. Returns whether a cut follows.
  // Only a plain cell has the registers to read two steps ahead.
  TE_DEVICE unsigned end_step(int step) {
    unsigned cut = 0;
    if (unit.live) {
      float* row = this->rows().gradient[this->index(step)] + unit.index;
      this->each_field(unit.plan.differentiated,
                       [&](auto field) { row[plan.offset[field]] = unit.d(field); });
      cut = this->cut_before(step);
    }
    unroll<kAllFields<Cell>>([&](auto field) { unit.set_d(field, 0); });  // frees the registers
    if (kPlain) unit.values = upcoming_;
    kPlain ? fetch(step + 2, upcoming_) : fetch(step + 1, unit.values);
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
