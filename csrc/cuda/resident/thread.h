// What a thread's forward and backward loops share.
#pragma once

#include "cuda/resident/exchange.h"
#include "cuda/resident/prefetch.h"
#include "cuda/resident/weights.h"
#include "cuda/unit.h"

namespace torch_ext::cuda::resident {

// A plain cell has no result but h.
template <class Cell, bool kPlain>
constexpr int kOutputs = kPlain ? 1 : Cell::kStates;

// 16 slots are 128 registers. The cells with options need some of those for their other fields,
// and a single gate has no use for so many.
template <class Cell, bool kBackward, bool kPlain>
constexpr Build kBuild{
    kBackward,           kPlain,
    Cell::kGates,        Cell::kGates == 1 ? 8 : (kPlain ? 16 : 12) / Cell::kGates,
    kVectorStride<Cell>, sizeof(StepRows<kOutputs<Cell, kPlain>>)};

template <class Cell, class Loop>
struct Arguments {
  Loop loop;
  Cell cells[2];
  Layout layout;
  Packed packed;
  unsigned zero;
};

template <class Cell, class Loop, bool kPlain>
struct Thread {
  static constexpr int kAhead = kBuild<Cell, Loop::kBackward, kPlain>.steps_ahead();
  using OwnWeights = Weights<Cell::kGates, kBuild<Cell, Loop::kBackward, kPlain>.register_chunks,
                             Loop::kBackward, kPlain>;
  using Rows = StepRows<kOutputs<Cell, kPlain>>;

  const Arguments<Cell, Loop>& arguments;
  const Loop& loop = arguments.loop;
  const Recurrence<float>& call = loop.call;
  const Plan& plan = call.plan;
  const Layout& layout = arguments.layout;
  OwnWeights weights{layout};
  Unit<Cell, kPlain, Exchange<OwnWeights::kOperands, kPlain>> unit{
      outline_of<Cell, kPlain>(call),
      call,
      {layout, arguments.packed},
      int(threadIdx.x) / layout.units,
      int(blockIdx.x) * layout.units + local_unit()};
  PrefetchRing<kAhead> ring{layout};
  const int first_operand = pinned(operand_of(0));
  int direction = kNone;
  // Of this thread's sequence, or where the launch ends. It is negative for a thread without work.
  int length = 0;
  int table_origin = 0;  // where the table would have step 0, in bytes of shared memory
  float dropout = 1;

  TE_DEVICE Sequence sequence_of(int job) const {
    const int way = job >= layout.jobs_per_direction;
    const int b = (job - way * layout.jobs_per_direction) * layout.sequences + unit.row;
    return sequence_at(call.batch, way, unit.row < layout.sequences ? b : call.batch.size);
  }

  // Takes up a job. Returns the step at which all its sequences have ended, or the launch does.
  TE_DEVICE int start(const Sequence& own) {
    __syncthreads();  // the last job may still read shared memory; reduce() has the barrier after
    if (own.direction != direction) load_weights(own.direction);
    direction = own.direction;
    length = kPlain && !owns(Cell::kHidden) ? -1 : lesser(own.length, loop.steps.end);
    if (unit.plan.drops && length >= 0 && owns(Cell::kHidden)) {
      dropout = loop.dropout(own, unit.index);
    }
    return reduce(int64_t(length), kThreads, Greater{});
  }

  // Calls prime() and then body(step, operand) for each step. They may use the rows of the step
  // before and kAhead after, or backward those of the step itself and kAhead + 1 after.
  template <class Prime, class Body>
  TE_DEVICE void each_step(int job, int end, const Prime& prime, const Body& body) {
    constexpr int kSpan = kTableSteps - kAhead - 1;
    for (int first = loop.steps.begin; first < end; first += kSpan) {
      fill_table(job, first - !Loop::kBackward);
      if (first == loop.steps.begin) prime();
      const int last = end < first + kSpan ? end : first + kSpan;
      const auto run = [&](auto operand) {
#pragma unroll 1
        for (int step = first; step < last; ++step) {
          unit.live = step < length;
          unit.exchange.change_buffer();
          body(step, operand);
        }
      };
      // A plain step is short enough that choosing a type in it would show.
      if constexpr (kPlain) {
        with_known(layout.operand, run);
      } else {
        run(layout.operand);
      }
    }
  }

  TE_DEVICE const Rows& rows(int step) const {
    return *reinterpret_cast<const Rows*>(shared_memory<char>() +
                                          (table_origin + step * int(sizeof(Rows))));
  }

  // The stored type is float32 or the operands', unless those are TF32.
  TE_DEVICE Format stored(Format operand) const {
    const Format own = call.precision.stored;
    if (operand == Format::kTensorFloat32) return own;
    return own == Format::kFloat32 ? Format::kFloat32 : operand;
  }

  TE_DEVICE void finish() const { unit.exchange.finish(); }

  // A plain cell's fields are all as wide as h.
  TE_DEVICE bool owns(int field) const {
    return unit.index < plan.width[kPlain ? +Cell::kHidden : field];
  }

  // For a thread with work: calls body(field) for those of a set that have a unit of this thread's.
  template <int kEnd = Cell::kFields, class Body>
  TE_DEVICE void each_field(FieldSet fields, const Body& body) const {
    unroll<kEnd>([&](auto field) {
      if (contains(fields, field) && (kPlain || owns(field))) body(field);
    });
  }

  // The same with body(field, the unit's address), for all the fields that a row has.
  template <int kEnd = Cell::kFields, class U, class Body>
  TE_DEVICE void each_field_in(U* row, FieldSet fields, const Body& body) const {
    row += unsigned(unit.index);
    each_field<kEnd>(fields, [&](auto field) {
      row = in_global_memory(row);
      body(field, kPlain ? row : row + plan.offset[field]);
      if (kPlain) row += unsigned(plan.widest_state);
    });
  }

  template <int kEnd = Cell::kStates, class Body>
  TE_DEVICE void each_state(const Body& body) const {
    unroll<kEnd>([&](auto part) {
      if (kPlain || owns(Cell::kHidden + part)) body(part);
    });
  }

  // Calls body(part, the address of this unit) for the states that are results of a step.
  template <class Body>
  TE_DEVICE void each_output(const Rows& own, Format format, const Body& body) const {
    each_state<kOutputs<Cell, kPlain>>([&](auto part) {
      char* row = own.outputs[part];
      if (row) body(part, in_global_memory(row + unsigned(unit.index * bytes_of(format))));
    });
  }

  TE_DEVICE bool has_zoneout_mask() const {
    return unit.plan.zones_out && call.zoneout.data && unit.index < plan.widest_state;
  }

  TE_DEVICE FieldSet targets(int stage) const {
    constexpr FieldSet kUsual = Cell::kPlain.targets;
    return kPlain ? kUsual : plan.stages[stage].targets;
  }

  TE_DEVICE float dropout_at(int stage) const {
    return unit.plan.drops && plan.stages[stage].recurrent ? dropout : 1;
  }

  // values(put) is as for Exchange::send.
  template <class Operand, class Values>
  TE_DEVICE void send(int stage, Operand operand, const Values& values) {
    if (unit.live && (kPlain || unit.index < layout.stages[stage].depth)) {
      unit.exchange.send(stage == 0 ? first_operand : operand_of(stage), operand, values);
    }
    unit.exchange.arrive();
  }

  // If the thread has this step, calls take(results) on its unit's share of the stage's product.
  template <class Operand, class Take>
  TE_DEVICE void multiply(int stage, int step, Operand operand, const Take& take) {
    unit.exchange.wait();
    with_known(operand, [&](auto known) {
      weights.template multiply<decltype(known)::value>(stage, unit.exchange,
                                                        unsigned(step) & arguments.zero);
    });
    __syncthreads();
    if (unit.live) take(weights.sum_parts(unit.row, local_unit()));
  }

  TE_DEVICE void run_cell(int stage) {
    const auto run = [&](const Cell& cell) {
      if constexpr (Loop::kBackward) {
        step_backward(cell, stage, unit);
      } else {
        step_forward(cell, stage, unit);
      }
    };
    if constexpr (kPlain) {
      if (!unit.live) return;
      Cell cell = arguments.cells[direction];
      cell.make_plain();
      run(cell);
    } else {
      run(arguments.cells[direction]);
    }
  }

 private:
  TE_DEVICE int local_unit() const { return threadIdx.x & (layout.units - 1); }

  TE_DEVICE int operand_of(int stage) const {
    return layout.operand_at(stage, unit.row, unit.index * bytes_of(layout.operand),
                             OwnWeights::kOperands);
  }

  TE_DEVICE void fill_table(int job, int first) {
    const int start =
        layout.rows + (unit.row & (layout.sequences - 1)) * kTableSteps * sizeof(Rows);
    table_origin = start - first * int(sizeof(Rows));
    __syncthreads();
    if (unit.row < layout.sequences) {
      const Sequence own = sequence_of(job);
      Rows* table = reinterpret_cast<Rows*>(shared_memory<char>() + start);
#pragma unroll 1
      for (int i = local_unit(); i < kTableSteps; i += layout.units) {
        table[i] = Rows::of(loop, own, first + i);
      }
    }
    __syncthreads();
  }

  TE_DEVICE void load_weights(int way) {
    const int count = layout.units * kVectorStride<Cell>, own = local_unit() * kVectorStride<Cell>;
    const float* vectors = arguments.packed.vectors + (way * layout.blocks + blockIdx.x) * count;
    if constexpr (kPlain) {
      unroll<kCommonSlots * Cell::kGates, kInputBias * Cell::kGates>(
          [&](auto i) { unit.biases[i / Cell::kGates][i % Cell::kGates] = vectors[own + i]; });
    } else {
      float* copy = reinterpret_cast<float*>(shared_memory<char>() + layout.vectors);
      for (int i = threadIdx.x; i < count; i += kThreads) copy[i] = vectors[i];
      unit.vectors = copy + own;
    }
    weights.load(arguments.packed, way);
  }
};

}  // namespace torch_ext::cuda::resident
