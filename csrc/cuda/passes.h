// The forward and the backward walk, in the form that the persistent and stepwise drivers run.
//
// Each sequence has a work row, in shared or in global memory. A pass alternates ticks, which run
// the cell on that row, with links, the matrix products, which are the driver's:
//   tick(0, 0), link 0, tick(0, 1), link 1, tick(1, 0), ..., tick(length, 0)
// for a cell with two stages. The first tick takes the state in and the last hands it out.
#pragma once

#include "cells/record.h"
#include "cells/step.h"
#include "cuda/team.h"

namespace torch_ext::cuda {

// work[target, +matrix.columns) (+)= work[source, +matrix.rows) matrix.
struct Link {
  Matrix matrix;
  int source, target;
  bool accumulate, drops;
};

template <class Cell, class Walk, class T = typename Cell::Scalar>
struct Pass : Walk {
  using Walk::call;
  Cell cells[2];

  TE_INLINE int links() const { return call.plan.stages.size; }

  // Dropout acts on h: forward that is the link's source, and backward its result.
  TE_DEVICE T source(const Walker& own, const Link& link, const T* work, int k) const {
    const T value = work[link.source + k];
    return link.drops && !Walk::kBackward ? value * this->dropout(own, k) : value;
  }

  TE_DEVICE void deliver(const Walker& own, const Link& link, T* work, int column, T sum) const {
    if (link.drops && Walk::kBackward) sum *= this->dropout(own, column);
    T& target = work[link.target + column];
    target = link.accumulate ? target + sum : sum;
  }

 protected:
  template <class Row>
  TE_DEVICE void run_cell(const Team& team, bool live, int stage, const Row& row) const {
    const TeamLanes<T> lanes{team, live, call.precision.stored};
    const RecordUnits<T, Row, TeamLanes<T>> units{call.plan, call.weights[team.direction], row,
                                                  lanes};
    if constexpr (Walk::kBackward) {
      step_backward(cells[team.direction], stage, units);
    } else {
      step_forward(cells[team.direction], stage, units);
    }
  }

  // Calls body(part, unit, its place among all the states).
  template <class Body>
  TE_DEVICE void each_state(const Team& team, const Body& body) const {
    for (int part = 0; part < Cell::kStates; ++part) {
      const StatePart own = call.plan.states[part];
      team.each(own.width, [&](int unit) { body(part, unit, own.start + unit); });
    }
  }
};

// Work row: [record | outgoing states].
template <class Cell, class T = typename Cell::Scalar>
struct ForwardPass : Pass<Cell, ForwardWalk<T>> {
  using ForwardWalk<T>::call;
  using ForwardWalk<T>::io;
  using ForwardWalk<T>::visits;

  TE_INLINE int work_width() const { return call.plan.record_width + call.plan.state_size; }

  TE_INLINE Link link(int direction, int index) const {
    const Product& product = call.plan.stages[index];
    return {this->weight(direction, product).transposed(), product.source, product.target, true,
            call.drops(product)};
  }

  TE_DEVICE void tick(const Team& team, T* work, int64_t visit, int index) const {
    if (index > 0 || visit > visits.begin) {
      step(team, work, index ? visit : visit - 1, (index ? index : this->links()) - 1);
    }
    if (index > 0) return;
    __syncthreads();
    if (visit <= team.length) turn(team, work, visit);
  }

 private:
  TE_DEVICE void step(const Team& team, T* work, int64_t visit, int stage) const {
    ForwardRow<T> row{work, work + call.plan.record_width};
    const bool live = this->has(team, visit);
    if (live) {
      const int64_t t = this->time(team, visit);
      unroll<Cell::kStates>([&](auto part) {
        row.outputs[part] = call.step_row(io.outputs[part], part, team.direction, team.b, t);
      });
      row.zoneout = call.zoneout_row(team.direction, team.b, t);
    }
    this->run_cell(team, live, stage, row);
  }

  // Puts the finished record away, and starts the next one or hands the state out.
  TE_DEVICE void turn(const Team& team, T* work, int64_t visit) const {
    const Plan& plan = call.plan;
    const bool saves = call.saved && this->has(team, visit - 1), goes_on = this->has(team, visit);
    T* finished = saves ? this->record(team, this->time(team, visit - 1)) : nullptr;
    const T* sums = goes_on ? this->sums_row(team, visit) : nullptr;
    const T* following = this->has(team, visit + 1) ? this->sums_row(team, visit + 1) : nullptr;
    team.each(plan.state, [&](int i) {
      if (finished) finished[i] = work[i];
      if (following && i < plan.sums_width) prefetch(following + i);
      work[i] = sums && i < plan.sums_width ? sums[i] : T(0);
    });
    const bool cut = goes_on && this->cut_before(team, this->time(team, visit));
    this->each_state(team, [&](int part, int unit, int i) {
      if (finished) finished[plan.state + i] = work[plan.state + i];
      const T state =
          visit == visits.begin ? this->first_state(team, part, unit) : work[plan.record_width + i];
      work[plan.state + i] = cut ? this->load_state(io.restart, team, part, unit) : state;
      if (!goes_on) this->hand_out(team, part, unit, state);
    });
  }
};

// Work row: [gradient row | carry]. Visits and stages run against the forward order.
template <class Cell, class T = typename Cell::Scalar>
struct BackwardPass : Pass<Cell, BackwardWalk<T>> {
  using BackwardWalk<T>::call;
  using BackwardWalk<T>::io;

  TE_INLINE int work_width() const { return call.plan.gradient_width + call.plan.state_size; }

  TE_INLINE Link link(int direction, int index) const {
    const int stage = this->links() - 1 - index;
    const Product& product = call.plan.stages[stage];
    return {this->weight(direction, product), product.target,
            stage == 0 ? call.plan.gradient_width : product.source, stage == 0,
            call.drops(product)};
  }

  TE_DEVICE void tick(const Team& team, T* work, int64_t visit, int index) const {
    if (index == 0) {
      if (visit <= team.length) turn(team, work, visit);
      __syncthreads();
    }
    BackwardRow<T> row{call.saved, work, work + call.plan.gradient_width};
    const bool live = this->has(team, visit);
    if (live) {
      const int64_t t = this->time(team, visit);
      row.record = this->record(team, t);
      unroll<Cell::kStates>([&](auto part) {
        row.d_outputs[part] = call.step_row(io.d_outputs[part], part, team.direction, team.b, t);
      });
      row.zoneout = call.zoneout_row(team.direction, team.b, t);
    }
    this->run_cell(team, live, this->links() - 1 - index, row);
  }

 private:
  // Puts the finished gradient row away, and takes the carry in, cuts it or hands it out.
  TE_DEVICE void turn(const Team& team, T* work, int64_t visit) const {
    const Plan& plan = call.plan;
    bool cut = false;
    if (visit > 0) {
      const int64_t t = this->time(team, visit - 1);
      T* finished = this->gradient(team, t);
      team.each(plan.gradient_width, [&](int i) { finished[i] = work[i]; });
      cut = this->cut_before(team, t);
    }
    T* carry = work + plan.gradient_width;
    this->each_state(team, [&](int part, int unit, int i) {
      if (visit == 0) carry[i] = this->load_state(io.d_final, team, part, unit);
      if (cut) carry[i] = this->divert(team, part, unit, carry[i]);
      if (visit == team.length) this->store_state(io.d_initial, team, part, unit, carry[i]);
    });
    if (!this->has(team, visit + 1)) return;
    const int64_t t = this->time(team, visit + 1);
    const T* following = this->record(team, t);
    team.each(plan.record_width, [&](int i) { prefetch(following + i); });
    if (const char* d_output = call.step_row(io.d_outputs[0], 0, team.direction, team.b, t)) {
      team.each(plan.states[0].width,
                [&](int i) { prefetch(d_output + i * bytes_of(call.precision.stored)); });
    }
  }
};

}  // namespace torch_ext::cuda
