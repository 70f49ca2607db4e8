// A thread's backward loop: forward's with the transposed weights, and the stages in reverse.
#pragma once

#include "cuda/resident/thread.h"

namespace torch_ext::cuda::resident {

template <class Cell, bool kPlain>
class Backward : public Thread<Cell, BackwardLoop<float>, kPlain> {
  using Base = Thread<Cell, BackwardLoop<float>, kPlain>;
  using Base::call;
  using Base::kAhead;
  using Base::length;
  using Base::loop;
  using Base::plan;
  using Base::unit;

 public:
  TE_DEVICE explicit Backward(const Arguments<Cell, BackwardLoop<float>>& arguments)
      : Base{arguments} {}

  TE_DEVICE void run(int job) {
    const Sequence own = this->sequence_of(job);
    const int end = this->start(own);
    if (length >= 0) {
      this->each_state([&](auto part) {
        unit.states[part] = loop.load_state(loop.io.d_final, own, part, unit.index);
        d_restart_[part] = 0;
      });
    }
    const auto prime = [&] {
#pragma unroll 1
      for (int step = -kAhead; step <= 0; ++step) read(step, step == 0, call.precision.stored);
    };
    this->each_step(job, end, prime, [&](int step, auto operand) { run_step(step, operand); });
    if (length < 0) return;
    this->each_state([&](auto part) {
      const Sequence own = this->sequence_of(job);
      loop.store_state(loop.io.d_initial, own, part, unit.index, unit.states[part]);
      loop.divert(own, part, unit.index, d_restart_[part]);
    });
  }

 private:
  template <class Operand>
  TE_DEVICE void run_step(int step, Operand operand) {
    int cut = 0;
#pragma unroll 1
    for (int stage = unit.plan.stages.size - 1; stage >= 0; --stage) {
      this->run_cell(stage);
      this->send(stage, operand, [&](auto put) {
        unroll<Cell::kHidden>([&](auto field) {
          if (contains(this->targets(stage), field)) put(unit.d(field));
        });
      });
      if (stage == 0) {
        if (unit.live) {
          write(step);
          cut = this->rows(step).cut;
          read(step + 1, true, this->stored(operand));
        }
        unroll<kAllFields<Cell>>([&](auto field) { unit.set_d(field, 0); });  // frees the registers
      }
      this->multiply(stage, step, operand,
                     [&](auto sum) { deliver(stage, sum.results[0] * this->dropout_at(stage)); });
    }
    unroll<Cell::kStates>([&](auto part) {
      if (cut) d_restart_[part] += unit.states[part], unit.states[part] = 0;
    });
  }

  // Takes what forward saved of a step, and its results' gradients, and fetches a later step's.
  // Past the sequence's end, what it takes is not used.
  TE_DEVICE void read(int step, bool takes, Format stored) {
    const auto take = [&](Prefetched values) {
      if (!takes) return;
      const auto& rows = this->rows(step);
      unit.values = {};
      this->each_field(unit.plan.recorded, [&](auto field) { unit.set(field, values.take()); });
      if (unit.plan.has_scalars) {
        unroll<kMaxScalars>([&](auto i) { unit.set_scalar(i, values.take()); });
      }
      if (this->has_zoneout_mask())
        unit.values.zoneout = values.take_bits(rows.zoneout + unit.index);
      this->each_output(rows, stored, [&](auto part, const char* address) {
        unit.values.d_outputs[part] = widen(values.take_bits(address), stored);
      });
    };
    this->ring.advance(take, [&](Prefetched values) {
      if (step + kAhead >= length) return;
      const auto& rows = this->rows(step + kAhead);
      this->each_field_in(rows.record, unit.plan.recorded,
                          [&](auto, const float* address) { values.fetch(address); });
      if (unit.plan.has_scalars) {
        unroll<kMaxScalars>([&](auto i) { values.fetch(rows.record + plan.scalars + i); });
      }
      if (this->has_zoneout_mask()) values.fetch_bits(rows.zoneout + unit.index, 1);
      this->each_output(rows, stored, [&](auto, const char* address) {
        values.fetch_bits(address, bytes_of(stored));
      });
    });
  }

  TE_DEVICE void write(int step) const {
    this->each_field_in(this->rows(step).gradient, unit.plan.differentiated,
                        [&](auto field, float* address) { *address = unit.d(field); });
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

  float d_restart_[Cell::kStates] = {};  // the sum over the cuts
};

}  // namespace torch_ext::cuda::resident
