// The stepwise driver's kernel for a plain cell. No unit needs another's values there, so each has
// a thread, which keeps its fields in registers. Like Pass::pointwise, a launch takes the last
// GEMM's result in and sets the next one's operand out.
#pragma once

#include "cuda/loop.h"
#include "cuda/unit.h"

namespace torch_ext::cuda {

// What the stepwise driver keeps between launches: a row for every direction and sequence in each.
struct StepBuffers {
  Matrix work, sources, results;
  const int64_t* ranks;  // the sequences' order in those, or null for their own

  TE_DEVICE void* row(const Matrix& matrix, const Batch& batch, const Sequence& own) const {
    return Operand::row(matrix, own.direction * batch.size + (ranks ? ranks[own.b] : own.b));
  }
};

template <class Cell, class Loop>
struct PlainStep {
  Loop loop;
  Cell cells[2];
  StepBuffers buffers;
  int64_t step;

  TE_INLINE int size() const { return loop.call.plan.widest_state; }
  TE_INLINE unsigned blocks_per_sequence() const { return ceil_div(size(), kThreads); }

  TE_DEVICE void operator()() const {
    const Recurrence<float>& call = loop.call;
    const Sequence own = sequence_at(call.batch, blockIdx.y, blockIdx.x / blocks_per_sequence());
    const int index = blockIdx.x % blocks_per_sequence() * kThreads + threadIdx.x;
    if (step > own.length || index >= size()) return;
    OwnUnit unit{outline_of<Cell, true>(call), call, {}, 0, index};
    unroll<kCommonSlots * Cell::kGates, kInputBias * Cell::kGates>([&](auto i) {
      const int slot = i / Cell::kGates, gate = i % Cell::kGates;
      const void* bias = call.weights[own.direction][slot];
      if (bias) unit.biases[slot][gate] = load(bias, gate * size() + index);
    });
    Cell cell = cells[own.direction];
    cell.make_plain();
    float* states = static_cast<float*>(buffers.row(buffers.work, call.batch, own)) + index;
    const auto* results =
        static_cast<float*>(buffers.row(buffers.results, call.batch, own)) + index;
    if (step > loop.steps.begin) {
      unroll<Cell::kStates>([&](auto part) { unit.states[part] = states[part * size()]; });
    }
    if constexpr (Loop::kBackward) {
      backward(cell, own, unit, results);
    } else {
      forward(cell, own, unit, results);
    }
    unroll<Cell::kStates>([&](auto part) { states[part * size()] = unit.states[part]; });
  }

 private:
  struct NoExchange {};
  using OwnUnit = Unit<Cell, true, NoExchange>;

  TE_DEVICE float load(const void* data, int index) const {
    return load_as<float>(data, index, loop.call.precision.stored);
  }

  TE_DEVICE void send(const Sequence& own, int column, float x) const {
    store_as(buffers.row(buffers.sources, loop.call.batch, own), column, buffers.sources.format, x);
  }

  // Calls body(field, its offset in a record or a gradient row).
  template <class Body>
  TE_DEVICE void each_field(const OwnUnit& unit, FieldSet fields, const Body& body) const {
    unroll<Cell::kFields>([&](auto field) {
      if (contains(fields, field)) body(field, loop.call.plan.offset[field] + unit.index);
    });
  }

  // Calls body(field, its column in the GEMM, less the unit's).
  template <class Body>
  TE_DEVICE void each_target(const Body& body) const {
    constexpr FieldSet kTargets = Cell::kPlain.targets;
    int column = -size();
    unroll<Cell::kHidden>([&](auto field) {
      if (contains(kTargets, field)) body(field, column += size());
    });
  }

  TE_DEVICE void forward(const Cell& cell, const Sequence& own, OwnUnit& unit,
                         const float* results) const {
    const Recurrence<float>& call = loop.call;
    if (step == loop.steps.begin) {
      unroll<Cell::kStates>(
          [&](auto part) { unit.states[part] = loop.first_state(own, part, unit.index); });
    } else {
      const int64_t t = loop.time(own, step - 1);
      const float* sums = loop.sums_row(own, step - 1);
      each_field(unit, unit.plan.sums, [&](auto field, int at) { unit.set(field, sums[at]); });
      each_target([&](auto field, int at) { unit.set(field, unit[field] + results[at]); });
      unroll<Cell::kStates>([&](auto part) { unit.set(Cell::kHidden + part, unit.states[part]); });
      step_forward(cell, 0, unit);
      if (char* output = call.step_row(loop.io.outputs[0], 0, own.direction, own.b, t)) {
        store_as(output, unit.index, call.precision.stored, unit.states[0]);
      }
      if (call.saved) {
        float* record = loop.record(own, t);
        each_field(unit, unit.plan.recorded, [&](auto field, int at) { record[at] = unit[field]; });
      }
    }
    const bool goes_on = loop.has(own, step);
    const bool cut = goes_on && loop.cut_before(own, loop.time(own, step));
    unroll<Cell::kStates>([&](auto part) {
      if (!goes_on) loop.hand_out(own, part, unit.index, unit.states[part]);
      if (cut) unit.states[part] = loop.load_state(loop.io.restart, own, part, unit.index);
    });
    if (goes_on) send(own, unit.index, unit.states[0]);
  }

  TE_DEVICE void backward(const Cell& cell, const Sequence& own, OwnUnit& unit,
                          const float* results) const {
    const Recurrence<float>& call = loop.call;
    if (step > 0) unit.states[0] += *results;
    const bool cut = step > 0 && loop.cut_before(own, loop.time(own, step - 1));
    unroll<Cell::kStates>([&](auto part) {
      float& carry = unit.states[part];
      if (step == 0) carry = loop.load_state(loop.io.d_final, own, part, unit.index);
      if (cut) carry = loop.divert(own, part, unit.index, carry);
      if (step == own.length) loop.store_state(loop.io.d_initial, own, part, unit.index, carry);
    });
    if (step == own.length) return;
    const int64_t t = loop.time(own, step);
    const float* record = loop.record(own, t);
    each_field(unit, unit.plan.recorded, [&](auto field, int at) { unit.set(field, record[at]); });
    if (const char* d_output = call.step_row(loop.io.d_outputs[0], 0, own.direction, own.b, t)) {
      unit.values.d_outputs[0] = load(d_output, unit.index);
    }
    step_backward(cell, 0, unit);
    float* gradient = loop.gradient(own, t);
    each_field(unit, unit.plan.differentiated,
               [&](auto field, int at) { gradient[at] = unit.d(field); });
    each_target([&](auto field, int at) { send(own, at + unit.index, unit.d(field)); });
  }
};

}  // namespace torch_ext::cuda
