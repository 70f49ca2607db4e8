// What a thread's forward and backward loops share.
#pragma once

#include "cuda/resident/unit.h"
#include "cuda/resident/weights.h"

namespace torch_ext::cuda::resident {

// 16 slots are 128 registers. The cells with options need some of those for their other fields.
template <class Cell, bool kBackward, bool kPlain>
constexpr Build kBuild{kBackward, kBackward ? 1 : Cell::kGates,
                       (kPlain ? 16 : 12) / (kBackward ? 1 : Cell::kGates), Cell::kGates,
                       kVectorStride<Cell>};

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
  static constexpr int kGates = kBuild<Cell, Loop::kBackward, kPlain>.gates;
  static constexpr int kChunks = kBuild<Cell, Loop::kBackward, kPlain>.register_chunks;

  const Arguments<Cell, Loop>& arguments;
  const Loop& loop = arguments.loop;
  const Recurrence<float>& call = loop.call;
  const Plan& plan = call.plan;
  const Layout& layout = arguments.layout;
  Weights<kGates, kChunks> weights{layout};
  Unit<Cell, kPlain> unit{
      outline_of<Cell, kPlain>(call),  call,
      {layout, arguments.packed},      shared_vectors() + local_unit() * kVectorStride<Cell>,
      int(threadIdx.x) / layout.units, int(blockIdx.x) * layout.units + local_unit()};
  int direction = kNone;
  int length = 0;              // of this thread's sequence, or where the launch ends
  int origin = 0, stride = 0;  // time = origin + stride * step
  float dropout = 1;

  TE_DEVICE Sequence sequence_of(int64_t job) const {
    const int way = job >= layout.jobs_per_direction;
    const int64_t b = (job - way * layout.jobs_per_direction) * layout.sequences + unit.row;
    return sequence_at(call.batch, way, unit.row < layout.sequences ? b : call.batch.size);
  }

  // Takes up a job. Returns the step at which all its sequences have ended, or the launch does.
  TE_DEVICE int start(const Sequence& own) {
    __syncthreads();  // the last job may still read shared memory; reduce() has the barrier after
    if (own.direction != direction) load_weights(own.direction);
    direction = own.direction;
    length = lesser(own.length, loop.steps.end);
    origin = loop.time(own, 0);
    stride = loop.time(own, 1) - origin;
    if (loop.has(own, loop.steps.begin)) {
      if (local_unit() == 0) locate(loop, own, rows());
      if (unit.plan.drops && owns(Cell::kHidden)) dropout = loop.dropout(own, unit.index);
    }
    return reduce(int64_t(length), kThreads, Greater{});
  }

  TE_DEVICE Rows& rows() const {
    return reinterpret_cast<Rows*>(shared_memory<char>() + layout.rows)[unit.row];
  }

  TE_DEVICE int64_t index(int step) const {
    const int t = origin + stride * step;
    return call.batch.step_offsets ? call.batch.step_offsets[t] : t;
  }

  // Recurrence::cut_before, for a step that the sequence has. As a bool it would be tested at
  // once, which waits for the load.
  TE_DEVICE unsigned cut_before(int step) const {
    if (!call.reset.data) return 0;
    if (!call.reversed(direction)) return *rows().reset[index(step)];
    // The flag is that of the next time, which the last one lacks.
    const int next = step + stride;
    return next >= 0 && next < length ? *rows().reset[index(next)] : 0;
  }

  TE_DEVICE void finish() const { unit.exchange.finish(); }

  // A plain cell's fields are all as wide as h.
  TE_DEVICE bool owns(int field) const {
    return unit.index < plan.width[kPlain ? +Cell::kHidden : field];
  }

  // Calls body(field) for those of a set that have a unit of this thread's.
  template <int kEnd = Cell::kFields, class Body>
  TE_DEVICE void each_field(FieldSet fields, const Body& body) const {
    if (kPlain && !owns(Cell::kHidden)) return;
    unroll<kEnd>([&](auto field) {
      if (contains(fields, field) && (kPlain || owns(field))) body(field);
    });
  }

  template <class Body>
  TE_DEVICE void each_state(const Body& body) const {
    if (kPlain && !owns(Cell::kHidden)) return;
    unroll<Cell::kStates>([&](auto part) {
      if (kPlain || owns(Cell::kHidden + part)) body(part);
    });
  }

  TE_DEVICE FieldSet targets(int stage) const {
    constexpr FieldSet kUsual = Cell::kPlain.targets;
    return kPlain ? kUsual : plan.stages[stage].targets;
  }

  TE_DEVICE float dropout_at(int stage) const {
    return unit.plan.drops && plan.stages[stage].recurrent ? dropout : 1;
  }

  TE_DEVICE unsigned zoneout_at(int64_t index) const {
    if (!unit.plan.zones_out || !call.zoneout.data || unit.index >= plan.widest_state) return 0;
    return rows().zoneout[index][unit.index];
  }

  TE_DEVICE void multiply(int stage, int step, float (&sums)[kGates]) {
    unit.exchange.wait();
    weights.multiply(stage, unit.exchange, unsigned(step) & arguments.zero, unit.row, local_unit(),
                     sums);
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
      if (!unit.live || !owns(Cell::kHidden)) return;
      Cell cell = arguments.cells[direction];
      cell.make_plain();
      run(cell);
    } else {
      run(arguments.cells[direction]);
    }
  }

 private:
  TE_DEVICE int local_unit() const { return threadIdx.x & (layout.units - 1); }
  TE_DEVICE float* shared_vectors() const {
    return reinterpret_cast<float*>(shared_memory<char>() + layout.vectors);
  }

  TE_DEVICE void load_weights(int way) {
    weights.load(arguments.packed, way);
    const int count = layout.units * kVectorStride<Cell>;
    const float* vectors = arguments.packed.vectors + (way * layout.blocks + blockIdx.x) * count;
    for (int i = threadIdx.x; i < count; i += kThreads) shared_vectors()[i] = vectors[i];
  }
};

}  // namespace torch_ext::cuda::resident
