// A thread's forward walk. A step is bound by latency, so it reads from memory a step ahead, and
// writes while the group waits for the next operand.
#pragma once

#include "cuda/resident/thread.h"

namespace torch_ext::cuda::resident {

template <class Cell, bool kPlain>
class Forward : public Thread<Cell, ForwardWalk<float>, kPlain> {
  using Base = Thread<Cell, ForwardWalk<float>, kPlain>;
  using Base::call;
  using Base::layout;
  using Base::length;
  using Base::plan;
  using Base::unit;
  using Base::walk;

 public:
  TE_DEVICE explicit Forward(const Arguments<Cell, ForwardWalk<float>>& arguments)
      : Base{arguments} {}

  TE_DEVICE void run(int64_t job) {
    const Walker own = this->walker_of(job);
    const int end = this->start(own), begin = walk.visits.begin;
    if (length >= begin) {
      this->each_state(
          [&](auto part) { unit.states[part] = walk.first_state(own, part, unit.index); });
    }
    fetch(begin);
    for (int visit = begin; visit < end; ++visit) {
      unit.live = visit < length;
      float incoming[Cell::kStates];
      unroll<Cell::kStates>([&](auto part) { incoming[part] = unit.states[part]; });
      if (cut_) {
        this->each_state([&](auto part) {
          incoming[part] = walk.load_state(walk.io.restart, this->walker_of(job), part, unit.index);
        });
      }
      unit.exchange.change_mailbox();
      send(0, incoming[0]);
      put_away(visit - 1);
      begin_step(incoming);
      fetch(visit + 1);
#pragma unroll 1
      for (int stage = 0; stage < unit.plan.stages.size; ++stage) {
        if (stage > 0) send(stage, source(stage));
        add_product(stage, visit);
        this->run_cell(stage);
      }
    }
    put_away(end - 1);
    if (length < begin) return;
    this->each_state([&](auto part) {
      walk.hand_out(this->walker_of(job), part, unit.index, unit.states[part]);
    });
  }

 private:
  TE_DEVICE void fetch(int visit) {
    cut_ = 0;
    if (visit >= length) return;
    const int64_t step = this->step(visit);
    const float* row =
        this->rows().sums[walk.carried ? visit - walk.visits.begin : step] + unit.index;
    this->template each_field<Cell::kGates>(
        unit.plan.sums, [&](auto field) { sums_[field] = row[plan.offset[field]]; });
    zoneout_ = this->zoneout_at(step);
    cut_ = this->cut_before(visit);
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
      unit.exchange.send(layout.links[stage], unit.row,
                         [&](auto put) { put(unit.index, x * this->dropout_at(stage)); });
    }
    unit.exchange.arrive();
  }

  // The targets take the results in order.
  TE_DEVICE void add_product(int stage, int visit) {
    float results[Cell::kGates];
    this->multiply(stage, visit, results);
    const FieldSet targets = this->targets(stage);
    unroll<Cell::kHidden>([&](auto field) {
      if (!contains(targets, field)) return;
      unit.set(field, unit[field] + results[0]);
      unroll<Cell::kGates - 1>([&](auto i) { results[i] = results[i + 1]; });
    });
  }

  TE_DEVICE void put_away(int visit) const {
    if (visit < walk.visits.begin || visit >= length) return;
    const int64_t step = this->step(visit);
    this->each_state([&](auto part) {
      if (part >= unit.plan.outputs || !walk.io.outputs[part].data) return;
      store_as(this->rows().states[part][step], unit.index, call.precision.stored,
               unit.states[part]);
    });
    if (!call.saved) return;
    float* record = this->rows().record[step];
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
