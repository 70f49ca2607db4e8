// The forward and the backward walk along a sequence, in the form that both drivers run.
//
// Each sequence has a work row, in shared or in global memory. A pass alternates ticks, which run
// the cell on that row, with links, the matrix products, which are the driver's:
//   tick(0, 0), link 0, tick(0, 1), link 1, tick(1, 0), ..., tick(length, 0)
// for a cell with two stages. The first tick takes the state in and the last hands it out.
#pragma once

#include "core/recurrent.h"
#include "cuda/team.h"

namespace torch_ext::cuda {

// work[target, +matrix.columns) (+)= work[source, +matrix.rows) matrix.
template <class T>
struct Link {
  runtime::Matrix<T> matrix;
  int source, target;
  bool accumulate;
};

// A product's weight as it is stored: [width, depth].
template <class Cell, class T = typename Cell::Scalar>
TE_INLINE runtime::Matrix<T> weight_of(const Cell& cell, const Product& product) {
  return {cell.weights[product.weight] + product.weight_offset(), product.width(), product.depth,
          greater(1, product.depth)};
}

template <class Cell, class T = typename Cell::Scalar>
struct Pass {
  using Scalar = T;
  Recurrence<Cell> call;

  TE_INLINE int links() const { return call.plan.stages.size; }

 protected:
  // The row of step t in a [directions, batch.rows, width] array.
  template <class U>
  TE_DEVICE U* row(U* data, int width, const Team& team, int64_t t) const {
    U* own = data + team.direction * call.batch.rows * width;
    return call.batch.at(as_steps(call.batch, own, width), team.b, t);
  }

  // Element i of h followed by c; null if the caller has no such part.
  template <class U>
  TE_DEVICE U* state_at(const States<U>& states, const Team& team, int i) const {
    const int part = i >= call.plan.outputs;
    U* state = call.state_row(states, part, team.direction, team.b);
    return state ? state + i - part * call.plan.outputs : nullptr;
  }

  TE_DEVICE T load_state(const States<const T>& states, const Team& team, int i) const {
    const T* element = state_at(states, team, i);
    return element ? *element : T(0);
  }

  TE_DEVICE bool cut_before(const Team& team, int64_t t) const {
    return call.cut_before(team.direction, team.b, t, team.length);
  }
};

// Work row: [record | outgoing state].
template <class Cell, class T = typename Cell::Scalar>
struct ForwardPass : Pass<Cell> {
  using Pass<Cell>::call;
  RecurrentForward<T> io;
  T* records;  // hold the input products, and are completed when the call saves

  TE_INLINE int work_width() const { return call.plan.record_width + call.plan.state_width(); }

  TE_INLINE Link<T> link(int direction, int index) const {
    const Product& product = call.plan.stages[index];
    return {weight_of(call.cells[direction], product).transposed(), product.source, product.target,
            true};
  }

  TE_DEVICE void tick(const Team& team, T* work, int64_t visit, int index) const {
    if (index > 0 || visit > 0) {
      run_cell(team, work, index ? visit : visit - 1, (index ? index : this->links()) - 1);
    }
    if (index > 0) return;
    __syncthreads();
    if (visit <= team.length) turn(team, work, visit);
  }

 private:
  TE_DEVICE int64_t time(const Team& team, int64_t visit) const {
    return call.reversed(team.direction) ? team.length - 1 - visit : visit;
  }

  TE_DEVICE T* record(const Team& team, int64_t visit) const {
    if (!team.has(visit)) return nullptr;
    return this->row(records, call.plan.record_width, team, time(team, visit));
  }

  TE_DEVICE void run_cell(const Team& team, T* work, int64_t visit, int stage) const {
    T* next = work + call.plan.record_width;
    T* output = next;
    if (io.output.data && team.has(visit)) {
      output = call.batch.at(io.output, team.b, time(team, visit));
      output += team.direction * call.plan.outputs;
    }
    call.cells[team.direction].forward(
        stage, TeamRow<T, ForwardRow<T>>{team, team.has(visit), {work, next, output}});
  }

  // Puts the finished record away, and starts the next one or hands the state out.
  TE_DEVICE void turn(const Team& team, T* work, int64_t visit) const {
    const Plan& plan = call.plan;
    T* finished = call.saved ? record(team, visit - 1) : nullptr;
    const T *current = record(team, visit), *following = record(team, visit + 1);
    const bool cut = current && this->cut_before(team, time(team, visit));
    team.each(plan.record_width, [&](int i) {
      if (finished) finished[i] = work[i];
      if (i < plan.state) {
        if (following) prefetch(following + i);
        if (current) work[i] = current[i];
        return;
      }
      const int unit = i - plan.state;
      const T state =
          visit == 0 ? this->load_state(io.initial, team, unit) : work[plan.record_width + unit];
      work[i] = cut ? T(0) : state;
      if (!current) *this->state_at(io.final, team, unit) = state;
    });
  }
};

// Work row: [gradient row | carry]. Visits and stages run against the forward order.
template <class Cell, class T = typename Cell::Scalar>
struct BackwardPass : Pass<Cell> {
  using Pass<Cell>::call;
  RecurrentBackward<T> io;
  T* gradients;  // [directions, batch.rows, plan.gradient_width]

  TE_INLINE int work_width() const { return call.plan.gradient_width + call.plan.state_width(); }

  TE_INLINE Link<T> link(int direction, int index) const {
    const int stage = this->links() - 1 - index;
    const Product& product = call.plan.stages[stage];
    return {weight_of(call.cells[direction], product), product.target,
            stage == 0 ? call.plan.gradient_width : product.source, stage == 0};
  }

  TE_DEVICE void tick(const Team& team, T* work, int64_t visit, int index) const {
    if (index == 0) {
      if (visit <= team.length) turn(team, work, visit);
      __syncthreads();
    }
    BackwardRow<T> row{call.saved, work, work + call.plan.gradient_width, nullptr};
    if (team.has(visit)) {
      row.record = record(team, visit);
      if (io.d_output.data) row.d_output = d_output(team, visit);
    }
    call.cells[team.direction].backward(this->links() - 1 - index,
                                        TeamRow<T, BackwardRow<T>>{team, team.has(visit), row});
  }

 private:
  TE_DEVICE int64_t time(const Team& team, int64_t visit) const {
    return call.reversed(team.direction) ? visit : team.length - 1 - visit;
  }

  TE_DEVICE const T* record(const Team& team, int64_t visit) const {
    return this->row(call.saved, call.plan.record_width, team, time(team, visit));
  }

  TE_DEVICE const T* d_output(const Team& team, int64_t visit) const {
    return call.batch.at(io.d_output, team.b, time(team, visit)) +
           team.direction * call.plan.outputs;
  }

  // Puts the finished gradient row away, and takes the carry in, cuts it or hands it out.
  TE_DEVICE void turn(const Team& team, T* work, int64_t visit) const {
    const Plan& plan = call.plan;
    bool cut = false;
    if (visit > 0) {
      const int64_t t = time(team, visit - 1);
      T* finished = this->row(gradients, plan.gradient_width, team, t);
      team.each(plan.gradient_width, [&](int i) { finished[i] = work[i]; });
      cut = this->cut_before(team, t);
    }
    T* carry = work + plan.gradient_width;
    team.each(plan.state_width(), [&](int unit) {
      if (visit == 0 || cut) carry[unit] = cut ? T(0) : this->load_state(io.d_final, team, unit);
      if (visit < team.length) return;
      if (T* d_initial = this->state_at(io.d_initial, team, unit)) *d_initial = carry[unit];
    });
    if (!team.has(visit + 1)) return;
    const T* following = record(team, visit + 1);
    team.each(plan.record_width, [&](int i) { prefetch(following + i); });
    if (!io.d_output.data) return;
    team.each(plan.outputs, [&](int i) { prefetch(d_output(team, visit + 1) + i); });
  }
};

}  // namespace torch_ext::cuda
