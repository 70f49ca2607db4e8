#include "cpu/program/division.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/packed.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {
namespace {

using program::Area;

// For one row, in vectors.
struct Work {
  double products = 0, others = 0;
  int segments = 0;
};

Work work_of(const program::Plan& plan, std::initializer_list<program::Phase> phases,
             Format operand) {
  const int lanes = operand == Format::kFloat64 ? kLanes<double> : kLanes<float>;
  Work work;
  for (const program::Phase phase : phases) {
    for (const program::Segment& segment : plan.segments[phase]) {
      ++work.segments;
      for (int index = segment.begin; index < segment.end; ++index) {
        const program::Instruction& code = plan.code[index];
        const auto [outer, depth, inner] = code.loops;
        if (code.op == program::Op::kProduct || code.op == program::Op::kDotTotal) {
          work.products += double(outer) * words_of(operand, depth) * ceil_div(inner, lanes);
        } else {
          const bool indexes = code.op == program::Op::kTake || code.op == program::Op::kPutTotal;
          work.others += double(outer) * (indexes ? 1 : depth) * inner / lanes;
        }
      }
    }
  }
  return work;
}

}  // namespace

// Tries every team size against a rough model of one thread's cycles in a step.
ProgramDivision divide_program(const program::Plan& plan, const Schedule& schedule, Format operand,
                               int slices) {
  constexpr double kCacheBytes = 768 << 10, kSyncCycles = 600, kOtherCycles = 3;
  constexpr double kCyclesWorthAThread = 40000, kMostSums = 1 << 25;
  const Work loop = work_of(plan, {program::kLoop}, operand);
  const Work outside = work_of(plan, {program::kBefore, program::kAfter}, operand);
  const double outside_cycles = outside.products / 2 + outside.others * kOtherCycles;
  const double row_cycles = loop.products / 2 + loop.others * kOtherCycles + outside_cycles;
  // Even one frame gains from a team, if that lets the matrices stay in the cores' own caches.
  const double matrix_bytes = (loop.products + outside.products) * kVectorBytes;
  const double misses = matrix_bytes > kCacheBytes ? matrix_bytes / 20 : 0;
  const int threads =
      threads_for(row_cycles * (schedule.live_rows() + 2) + misses, kCyclesWorthAThread);
  const int64_t most_slices =
      greater(1, lesser(schedule.sequences(), 1 + kMostSums / (1 + plan.width_of(Area::kSums))));
  const double sequences = double(schedule.live_rows()) / greater(1, schedule.steps());

  ProgramDivision best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (int members = 1; members <= greater(1, threads / greater(1, slices)); ++members) {
    const int own_slices = slices ? slices : lesser(threads / members, most_slices);
    const double rows = std::ceil(sequences / own_slices);
    for (const int sharing : {1, members}) {
      const double vectors = loop.products / sharing, bytes = vectors * kVectorBytes;
      const double fetch = bytes / (bytes > kCacheBytes ? 20 : 40);
      double cycles = std::max(vectors * rows / 2, fetch) + fetch / 8;
      cycles += loop.others * kOtherCycles * std::ceil(rows / sharing);
      // What one member writes, another reads from far away.
      cycles +=
          outside_cycles * rows / members + (members > 1) * rows * plan.width_of(Area::kSpan) / 4.;
      if (sharing > 1)
        cycles += (kSyncCycles + 50 * members) * loop.segments + rows * loop.others * 2;
      if (cycles < best_cycles) {
        best_cycles = cycles;
        best = {own_slices, members, sharing > 1};
      }
    }
  }
  return best;
}

bool is_worth_hoisting(const program::Graph& graph, int64_t sequences) {
  constexpr int64_t kSmallStep = 1 << 12;
  int64_t elements = 0;
  for (const program::Node& node : graph.nodes) {
    if (node.scope == program::Scope::kRow && !node.backward) elements += node.width;
  }
  return elements * sequences <= kSmallStep;
}

int64_t span_capacity(const program::Plan& plan, int64_t sequences, int element_bytes) {
  constexpr int64_t kCachedBytes = 384 << 10, kMostBytes = 4 << 20, kFewest = 128, kMost = 512;
  const int64_t bytes = greater(1, plan.width_of(Area::kSpan) * element_bytes);
  // Products outside the loop want many rows more than they want those in cache.
  const int64_t rows = lesser(std::clamp(kCachedBytes / bytes, kFewest, kMost), kMostBytes / bytes);
  return greater(1, rows / greater(1, sequences)) * sequences;
}

int64_t block_capacity(const program::Plan& plan, int element_bytes) {
  constexpr int64_t kCachedBytes = 20 << 10, kMost = 128;
  const int64_t bytes = greater(1, plan.width_of(Area::kBlock) * element_bytes);
  return std::clamp<int64_t>(kCachedBytes / bytes, 1, kMost);
}

}  // namespace torch_ext::cpu
