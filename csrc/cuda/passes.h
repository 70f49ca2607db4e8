// The forward and the backward loop, in the form that the persistent and stepwise drivers run.
//
// Each sequence has a work row, in shared or in global memory. A pass alternates pointwise
// phases, which run the cell on that row, with GEMMs, which are the driver's:
//   pointwise(0, 0), gemm 0, pointwise(0, 1), gemm 1, pointwise(1, 0), ..., pointwise(length, 0)
// for a cell with two stages. The first phase takes the state in and the last hands it out.
#pragma once

#include "cells/record.h"
#include "cells/step.h"
#include "cuda/sequence_threads.h"

namespace torch_ext::cuda {

// work[target, +matrix.columns) (+)= work[source, +matrix.rows) matrix.
struct Gemm {
  Matrix matrix;
  int source, target;
  bool accumulate, drops;
};

template <class Cell, class Loop, class T = typename Cell::Scalar>
struct Pass : Loop {
  using OwnCell = Cell;
  using OwnLoop = Loop;
  using Loop::call;
  Cell cells[2];

  TE_INLINE int stages() const { return call.plan.stages.size; }

  // Dropout acts on h: forward that is the GEMM's source, and backward its result.
  TE_DEVICE T source(const Sequence& own, const Gemm& gemm, const T* work, int k) const {
    const T value = work[gemm.source + k];
    return gemm.drops && !Loop::kBackward ? value * this->dropout(own, k) : value;
  }

  TE_DEVICE void deliver(const Sequence& own, const Gemm& gemm, T* work, int column, T sum) const {
    if (gemm.drops && Loop::kBackward) sum *= this->dropout(own, column);
    T& target = work[gemm.target + column];
    target = gemm.accumulate ? target + sum : sum;
  }

 protected:
  template <class Row>
  TE_DEVICE void run_cell(const SequenceThreads& threads, bool live, int stage,
                          const Row& row) const {
    const ThreadLanes<T> lanes{threads, live, call.precision.stored};
    const RecordUnits<T, Row, ThreadLanes<T>> units{call.plan, call.weights[threads.direction], row,
                                                    lanes};
    if constexpr (Loop::kBackward) {
      step_backward(cells[threads.direction], stage, units);
    } else {
      step_forward(cells[threads.direction], stage, units);
    }
  }

  // Calls body(part, unit, its place among all the states).
  template <class Body>
  TE_DEVICE void each_state(const SequenceThreads& threads, const Body& body) const {
    for (int part = 0; part < Cell::kStates; ++part) {
      const StatePart own = call.plan.states[part];
      threads.each(own.width, [&](int unit) { body(part, unit, own.start + unit); });
    }
  }
};

// Work row: [record | outgoing states].
template <class Cell, class T = typename Cell::Scalar>
struct ForwardPass : Pass<Cell, ForwardLoop<T>> {
  using ForwardLoop<T>::call;
  using ForwardLoop<T>::io;
  using ForwardLoop<T>::steps;

  TE_INLINE int work_width() const { return call.plan.record_width + call.plan.state_size; }

  TE_INLINE Gemm gemm(int direction, int index) const {
    const Product& product = call.plan.stages[index];
    return {this->weight(direction, product).transposed(), product.source, product.target, true,
            call.drops(product)};
  }

  TE_DEVICE void pointwise(const SequenceThreads& threads, T* work, int64_t step, int index) const {
    if (index > 0 || step > steps.begin) {
      run_stage(threads, work, index ? step : step - 1, (index ? index : this->stages()) - 1);
    }
    if (index > 0) return;
    __syncthreads();
    if (step <= threads.length) next_step(threads, work, step);
  }

 private:
  TE_DEVICE void run_stage(const SequenceThreads& threads, T* work, int64_t step, int stage) const {
    ForwardRow<T> row{work, work + call.plan.record_width};
    const bool live = this->has(threads, step);
    if (live) {
      const int64_t t = this->time(threads, step);
      unroll<Cell::kStates>([&](auto part) {
        row.outputs[part] = call.step_row(io.outputs[part], part, threads.direction, threads.b, t);
      });
      row.zoneout = call.zoneout_row(threads.direction, threads.b, t);
    }
    this->run_cell(threads, live, stage, row);
  }

  // Puts the finished record away, and starts the next one or hands the state out.
  TE_DEVICE void next_step(const SequenceThreads& threads, T* work, int64_t step) const {
    const Plan& plan = call.plan;
    const bool saves = call.saved && this->has(threads, step - 1),
               goes_on = this->has(threads, step);
    T* finished = saves ? this->record(threads, this->time(threads, step - 1)) : nullptr;
    const T* sums = goes_on ? this->sums_row(threads, step) : nullptr;
    const T* following = this->has(threads, step + 1) ? this->sums_row(threads, step + 1) : nullptr;
    threads.each(plan.state, [&](int i) {
      if (finished) finished[i] = work[i];
      if (following && i < plan.sums_width) prefetch(following + i);
      work[i] = sums && i < plan.sums_width ? sums[i] : T(0);
    });
    const bool cut = goes_on && this->cut_before(threads, this->time(threads, step));
    this->each_state(threads, [&](int part, int unit, int i) {
      if (finished) finished[plan.state + i] = work[plan.state + i];
      const T state = step == steps.begin ? this->first_state(threads, part, unit)
                                          : work[plan.record_width + i];
      work[plan.state + i] = cut ? this->load_state(io.restart, threads, part, unit) : state;
      if (!goes_on) this->hand_out(threads, part, unit, state);
    });
  }
};

// Work row: [gradient row | carry]. Steps and stages run against the forward order.
template <class Cell, class T = typename Cell::Scalar>
struct BackwardPass : Pass<Cell, BackwardLoop<T>> {
  using BackwardLoop<T>::call;
  using BackwardLoop<T>::io;

  TE_INLINE int work_width() const { return call.plan.gradient_width + call.plan.state_size; }

  TE_INLINE Gemm gemm(int direction, int index) const {
    const int stage = this->stages() - 1 - index;
    const Product& product = call.plan.stages[stage];
    return {this->weight(direction, product), product.target,
            stage == 0 ? call.plan.gradient_width : product.source, stage == 0,
            call.drops(product)};
  }

  TE_DEVICE void pointwise(const SequenceThreads& threads, T* work, int64_t step, int index) const {
    if (index == 0) {
      if (step <= threads.length) next_step(threads, work, step);
      __syncthreads();
    }
    BackwardRow<T> row{call.saved, work, work + call.plan.gradient_width};
    const bool live = this->has(threads, step);
    if (live) {
      const int64_t t = this->time(threads, step);
      row.record = this->record(threads, t);
      unroll<Cell::kStates>([&](auto part) {
        row.d_outputs[part] =
            call.step_row(io.d_outputs[part], part, threads.direction, threads.b, t);
      });
      row.zoneout = call.zoneout_row(threads.direction, threads.b, t);
    }
    this->run_cell(threads, live, this->stages() - 1 - index, row);
  }

 private:
  // Puts the finished gradient row away, and takes the carry in, cuts it or hands it out.
  TE_DEVICE void next_step(const SequenceThreads& threads, T* work, int64_t step) const {
    const Plan& plan = call.plan;
    bool cut = false;
    if (step > 0) {
      const int64_t t = this->time(threads, step - 1);
      T* finished = this->gradient(threads, t);
      threads.each(plan.gradient_width, [&](int i) { finished[i] = work[i]; });
      cut = this->cut_before(threads, t);
    }
    T* carry = work + plan.gradient_width;
    this->each_state(threads, [&](int part, int unit, int i) {
      if (step == 0) carry[i] = this->load_state(io.d_final, threads, part, unit);
      if (cut) carry[i] = this->divert(threads, part, unit, carry[i]);
      if (step == threads.length) this->store_state(io.d_initial, threads, part, unit, carry[i]);
    });
    if (!this->has(threads, step + 1)) return;
    const int64_t t = this->time(threads, step + 1);
    const T* following = this->record(threads, t);
    threads.each(plan.record_width, [&](int i) { prefetch(following + i); });
    if (const char* d_output = call.step_row(io.d_outputs[0], 0, threads.direction, threads.b, t)) {
      threads.each(plan.states[0].width,
                   [&](int i) { prefetch(d_output + i * bytes_of(call.precision.stored)); });
    }
  }
};

}  // namespace torch_ext::cuda
