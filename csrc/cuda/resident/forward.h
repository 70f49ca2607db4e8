// A thread's forward loop. A step is bound by latency, so it reads from memory a step ahead, and
// writes while the group waits for the next operand.
#pragma once

#include "cuda/resident/thread.h"

namespace torch_ext::cuda::resident {

template <class Cell, bool kPlain>
class Forward : public Thread<Cell, ForwardLoop<float>, kPlain> {
  using Base = Thread<Cell, ForwardLoop<float>, kPlain>;
  using Base::call;
  using Base::layout;
  using Base::length;
  using Base::loop;
  using Base::plan;
  using Base::unit;

 public:
  TE_DEVICE explicit Forward(const Arguments<Cell, ForwardLoop<float>>& arguments)
      : Base{arguments} {}

  TE_DEVICE void run(int64_t job) {
    const Sequence own = this->sequence_of(job);
    const int end = this->start(own), begin = loop.steps.begin;
    if (length >= begin) {
      this->each_state(
          [&](auto part) { unit.states[part] = loop.first_state(own, part, unit.index); });
    }
    fetch(begin);
    for (int step = begin; step < end; ++step) {
      unit.live = step < length;
      float incoming[Cell::kStates];
      unroll<Cell::kStates>([&](auto part) { incoming[part] = unit.states[part]; });
      if (cut_) {
        this->each_state([&](auto part) {
          incoming[part] =
              loop.load_state(loop.io.restart, this->sequence_of(job), part, unit.index);
        });
      }
      unit.exchange.change_mailbox();
      send(0, incoming[0]);
      put_away(step - 1);
      begin_step(incoming);
      fetch(step + 1);
#pragma unroll 1
      for (int stage = 0; stage < unit.plan.stages.size; ++stage) {
        if (stage > 0) send(stage, source(stage));
        add_product(stage, step);
        this->run_cell(stage);
      }
    }
    put_away(end - 1);
    if (length < begin) return;
    this->each_state([&](auto part) {
      loop.hand_out(this->sequence_of(job), part, unit.index, unit.states[part]);
    });
  }

 private:
  TE_DEVICE void fetch(int step) {
    cut_ = 0;
    if (step >= length) return;
    const int64_t index = this->index(step);
    const float* row =
        this->rows().sums[loop.carried ? step - loop.steps.begin : index] + unit.index;
    this->template each_field<Cell::kGates>(
        unit.plan.sums, [&](auto field) { sums_[field] = row[plan.offset[field]]; });
    zoneout_ = this->zoneout_at(index);
    cut_ = this->cut_before(step);
  }

  TE_DEVICE void begin_step(const float (&incoming)[Cell::kStates]) {
    unroll<Cell::kHidden>([&](auto field) { unit.set(field, 0); });
    this->template each_field<Cell::kGates>(unit.plan.sums,
                                            [&](auto field) { unit.set(field, sums_[field]); });
    unroll<Cell::kStates>([&](auto part) { unit.set(Cell::kHidden + part, incoming[part]); });
    unit.values.zoneout = zoneout_;
  }

  TE_DEVICE float source(int stage) const {
    float x = 0;
    unroll<Cell::kHidden>([&](auto field) {
      const float candidate = unit[field];
      x = field == plan.stages[stage].source_field ? candidate : x;
    });
    return x;
  }

  TE_DEVICE void send(int stage, float x) {
    if (unit.live && unit.index < plan.stages[stage].depth) {
      unit.exchange.send(layout.stages[stage], unit.row,
                         [&](auto put) { put(unit.index, x * this->dropout_at(stage)); });
    }
    unit.exchange.arrive();
  }

  // The targets take the results in order.
  TE_DEVICE void add_product(int stage, int step) {
    float results[Cell::kGates];
    this->multiply(stage, step, results);
    const FieldSet targets = this->targets(stage);
    unroll<Cell::kHidden>([&](auto field) {
      if (!contains(targets, field)) return;
      unit.set(field, unit[field] + results[0]);
      unroll<Cell::kGates - 1>([&](auto i) { results[i] = results[i + 1]; });
    });
  }

  TE_DEVICE void put_away(int step) const {
    if (step < loop.steps.begin || step >= length) return;
    const int64_t index = this->index(step);
    this->each_state([&](auto part) {
      if (part >= unit.plan.outputs || !loop.io.outputs[part].data) return;
      store_as(this->rows().states[part][index], unit.index, call.precision.stored,
               unit.states[part]);
    });
    if (!call.saved) return;
    float* record = this->rows().record[index];
    this->each_field(unit.plan.recorded,
                     [&](auto field) { record[plan.offset[field] + unit.index] = unit[field]; });
    if (unit.plan.has_scalars && unit.index == 0) {
      unroll<kMaxScalars>([&](auto i) { record[plan.scalars + i] = unit.scalar(i); });
    }
  }

  // Of the coming step. The input products' targets are among a cell's first kGates fields.
  float sums_[Cell::kGates] = {};
  unsigned zoneout_ = 0, cut_ = 0;
};

}  // namespace torch_ext::cuda::resident
