#include "cpu/schedule.h"

#include <algorithm>
#include <limits>

#include "cpu/gemm.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {

Schedule::Schedule(const Batch& batch)
    : sequences_(batch.size), steps_(batch.size ? batch.steps : 0) {
  if (batch.full() || batch.size == 0) return;
  ranked_.reserve(sequences_);
  for (int64_t b = 0; b < sequences_; ++b) ranked_.push_back({b, batch.length(b)});
  std::stable_sort(ranked_.begin(), ranked_.end(),
                   [](const Ranked& a, const Ranked& b) { return a.length > b.length; });
  steps_ = ranked_[0].length;
  first_rows_.resize(steps_ + 1);
  for (int64_t t = 0, alive = sequences_; t < steps_; ++t) {
    while (ranked_[alive - 1].length <= t) --alive;
    first_rows_[t + 1] = first_rows_[t] + alive;
  }
}

std::vector<int64_t> Schedule::slice_bounds(int64_t slices) const {
  std::vector<int64_t> bounds(slices + 1, sequences_);
  bounds[0] = 0;
  int64_t rank = 0, rows = 0;
  for (int64_t slice = 1; slice < slices; ++slice) {
    const double goal = double(live_rows()) * slice / slices;
    while (rank < sequences_ && rows + length(rank) / 2.0 < goal) rows += length(rank++);
    bounds[slice] = rank;
  }
  return bounds;
}

// Tries every team size against a rough model of one thread's time, in cycles. Slices need no
// synchronisation, but each reads and packs all the weights; members read only their share.
Division divide_work(const Plan& plan, const Schedule& schedule, int directions, Format operand,
                     bool packed, bool saves) {
  // Cores on different chiplets synchronise several times as slowly, so a team must win clearly.
  // In training, the members of a team also share their records.
  const double sync_cycles = saves ? 1400 : 1100, line_cycles = saves ? 50 : 25;
  constexpr double kPackCycles = 4;
  const int lanes = operand == Format::kFloat64 ? kLanes<double> : kLanes<float>;
  const auto words = [&](const Product& product) {
    return double(product.width()) * words_of(operand, product.depth);
  };
  double recurrent = 0, input = 0;
  for (const Product& product : plan.stages) recurrent += words(product);
  for (const Product& product : plan.inputs) input += words(product);
  const double rows = schedule.live_rows(), steps = schedule.steps();
  const double work = (recurrent + input) * (rows + 2) * directions;
  const int threads = greater(1, threads_for(work, kMultiplyAddGrain) / directions);
  if (threads == 1 || rows == 0) return {};

  const int unit_vectors = ceil_div(plan.stages[0].block, lanes);
  const int phases = plan.stages.size + plan.needs_whole_rows();
  Division best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (int members = 1; members <= lesser(threads, unit_vectors); ++members) {
    const int slices = lesser(threads / members, schedule.sequences());
    const double share = double(ceil_div(unit_vectors, members)) / unit_vectors;
    const double slice_rows = rows / schedule.sequences() * ceil_div(schedule.sequences(), slices);
    const double vectors = share * recurrent / lanes, input_vectors = share * input / lanes;
    const double fetch =
        vectors * kVectorBytes / (vectors * kVectorBytes > kOwnCacheBytes ? 20 : 40);
    const double per_row =
        cycles_per_vector(operand, slice_rows / steps, plan.stages[0].depth,
                          plan.stages[0].blocks * ceil_div(unit_vectors, members));
    double cycles = std::max(vectors * slice_rows * per_row, fetch * steps) + fetch * steps / 8;
    cycles += input_vectors * slice_rows * per_row +
              (packed ? 0 : (vectors + input_vectors) * kPackCycles);
    if (members > 1) {
      // Members read each other's h, and fight over a gate's cache lines if it starts within one.
      const double contested = plan.stages[0].block % (lanes * 64 / kVectorBytes) ? 900 : 0;
      const double per_line = plan.needs_whole_rows() ? 80 : line_cycles;
      const double exchange =
          slice_rows * (unit_vectors * kVectorBytes / 64. * per_line + contested);
      cycles += (sync_cycles + 50 * members) * phases * steps + exchange;
    }
    if (cycles < best_cycles) {
      best_cycles = cycles;
      best = {slices, members};
    }
  }
  return best;
}

}  // namespace torch_ext::cpu
