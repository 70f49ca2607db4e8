// A thread's forward loop. A step is bound by latency, so it reads and writes global memory while
// the group waits for the next operand.
#pragma once

#include "cuda/resident/thread.h"

namespace torch_ext::cuda::resident {

template <class Cell, bool kPlain>
class Forward : public Thread<Cell, ForwardLoop<float>, kPlain> {
  using Base = Thread<Cell, ForwardLoop<float>, kPlain>;
  using Base::call;
  using Base::kAhead;
  using Base::length;
  using Base::loop;
  using Base::plan;
  using Base::unit;

 public:
  TE_DEVICE explicit Forward(const Arguments<Cell, ForwardLoop<float>>& arguments)
      : Base{arguments} {}

  TE_DEVICE void run(int job) {
    const Sequence own = this->sequence_of(job);
    const int end = this->start(own), begin = loop.steps.begin;
    if (length >= begin) {
      this->each_state([&](auto part) {
        unit.states[part] = loop.first_state(own, part, unit.index);
        restart_[part] = loop.load_state(loop.io.restart, own, part, unit.index);
      });
    }
    const auto prime = [&] {
#pragma unroll 1
      for (int step = begin - kAhead; step < begin; ++step) read(step, false);
      cut_ = this->rows(begin).cut;
    };
    this->each_step(job, end, prime, [&](int step, auto operand) { run_step(step, operand); });
    if (length < begin) return;
    if (length == end && end > begin) write(end - 1, call.precision.stored);
    this->each_state([&](auto part) {
      loop.hand_out(this->sequence_of(job), part, unit.index, unit.states[part]);
    });
  }

 private:
  template <class Operand>
  TE_DEVICE void run_step(int step, Operand operand) {
    float incoming[Cell::kStates];
    unroll<Cell::kStates>(
        [&](auto part) { incoming[part] = cut_ ? restart_[part] : unit.states[part]; });
    this->send(0, operand, [&](auto put) { put(incoming[0] * this->dropout_at(0)); });
    if (step <= length) {
      if (step > int(loop.steps.begin)) write(step - 1, this->stored(operand));
      cut_ = this->rows(step + 1).cut;
      read(step, true);
    }
    unroll<Cell::kStates>([&](auto part) { unit.set(Cell::kHidden + part, incoming[part]); });
#pragma unroll 1
    for (int stage = 0; stage < unit.plan.stages.size; ++stage) {
      if (stage > 0) {
        this->send(stage, operand, [&](auto put) { put(source(stage) * this->dropout_at(stage)); });
      }
      this->multiply(stage, step, operand, [&](auto sums) { add_product(stage, sums.results); });
      this->run_cell(stage);
    }
  }

  // Takes a step's input sums, which are among the first kGates fields, and fetches later ones.
  // Past the sequence's end, what it takes is not used.
  TE_DEVICE void read(int step, bool takes) {
    const auto take = [&](Prefetched values) {
      if (!takes) return;
      unroll<Cell::kHidden>([&](auto field) { unit.set(field, 0); });
      this->template each_field<Cell::kGates>(unit.plan.sums,
                                              [&](auto field) { unit.set(field, values.take()); });
      if (this->has_zoneout_mask()) {
        unit.values.zoneout = values.take_bits(this->rows(step).zoneout + unit.index);
      }
    };
    this->ring.advance(take, [&](Prefetched values) {
      if (step + kAhead >= length) return;
      const auto& rows = this->rows(step + kAhead);
      this->template each_field_in<Cell::kGates>(
          rows.sums, unit.plan.sums, [&](auto, const float* sum) { values.fetch(sum); });
      if (this->has_zoneout_mask()) values.fetch_bits(rows.zoneout + unit.index, 1);
    });
  }

  TE_DEVICE float source(int stage) const {
    float x = 0;
    unroll<Cell::kHidden>([&](auto field) {
      const float candidate = unit[field];
      x = field == plan.stages[stage].source_field ? candidate : x;
    });
    return x;
  }

  // The targets take the results in order.
  TE_DEVICE void add_product(int stage, float (&results)[Cell::kGates]) {
    const FieldSet targets = this->targets(stage);
    unroll<Cell::kHidden>([&](auto field) {
      if (!contains(targets, field)) return;
      unit.set(field, unit[field] + results[0]);
      unroll<Cell::kGates - 1>([&](auto i) { results[i] = results[i + 1]; });
    });
  }

  TE_DEVICE void write(int step, Format stored) const {
    const auto& rows = this->rows(step);
    this->each_output(rows, stored, [&](auto part, char* address) {
      store_as(address, 0, stored, unit.states[part]);
    });
    if (!call.saved) return;
    this->each_field_in(rows.record, unit.plan.recorded,
                        [&](auto field, float* address) { *address = unit[field]; });
    if (unit.plan.has_scalars && unit.index == 0) {
      unroll<kMaxScalars>([&](auto i) { rows.record[plan.scalars + i] = unit.scalar(i); });
    }
  }

  float restart_[Cell::kStates] = {};
  int cut_ = 0;  // before the coming step
};

}  // namespace torch_ext::cuda::resident
