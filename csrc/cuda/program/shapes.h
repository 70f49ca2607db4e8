// Chooses how tasks are spread over the device, from rough times in microseconds on an H100.
#pragma once

#include <optional>
#include <set>

#include "cuda/program/routine.h"

namespace torch_ext::cuda::interpreter {

inline int64_t power_of_two_from(int64_t least) {
  int64_t power = 1;
  while (power < least) power *= 2;
  return power;
}

class Shapes {
 public:
  Shapes(int64_t sequences, Format operand) : sequences_(sequences), operand_(operand) {}

  // How many parts of a window would fill the device.
  int64_t most_parts() const { return ceil_div(blocks_ * kMostTileRows, greater(1, sequences_)); }

  // For all the rows of a window at once.
  RoutineShape outside_loop(const Tasks& tasks, int64_t parts) const {
    constexpr int64_t kElementsForALane = 4;
    const int lanes =
        std::clamp<int64_t>(greater(power_of_two_from(widest(tasks)) / kElementsForALane,
                                    kThreads / power_of_two_from(sequences_)),
                            kWarp, kThreads);
    return {lanes, lesser(parts, greater(1, blocks_ / tiles(lanes))), half_shared_, true, false};
  }

  // For one step, where a sequence's values may be wide enough for many blocks.
  RoutineShape one_step(const Tasks& tasks) const { return best_for_one_step(tasks).first; }

  // For all steps in one launch, if the commands fit.
  std::optional<RoutineShape> whole_loop(const Tasks& tasks) const {
    if (int64_t(tasks.size()) > most_commands(shared_)) return {};
    int best = kThreads;
    for (int lanes = kThreads / 2; lanes >= kWarp; lanes /= 2) {
      if (loop_time(tasks, lanes) < loop_time(tasks, best)) best = lanes;
    }
    return RoutineShape{best, 1, shared_, true, true};
  }

  // Of a step in such a launch.
  double loop_time(const Tasks& tasks, int lanes) const {
    constexpr double kSharedBytes = 1.2e5, kCacheBytes = 6e4, kAllCacheBytes = 3.5e6;
    constexpr double kProduct = 0.4;
    const int rows = lesser(tile_rows(lanes), sequences_);
    const double passes = is_half(operand_) || rows == 1 ? 1 : 1.3 * ceil_div(rows, 4);
    double time = 0, read = 0, distinct = 0;
    std::set<MatrixKey> seen;
    for (const Task& task : tasks) {
      time += task.op == Op::kProduct ? kProduct * task.loops.outer : task_time(task, lanes);
      if (task.op != Op::kProduct) continue;
      const double bytes = MatrixShape::of(task.loops.depth, task.loops.inner, operand_).bytes();
      read += bytes * task.loops.outer * passes;
      distinct += seen.insert(matrix_key(task)).second * bytes;
    }
    const double far = read * std::max(0., 1 - 0.8 * shared_ / std::max(1., distinct));
    const double speed = std::min(kCacheBytes, kAllCacheBytes / lesser(tiles(lanes), processors_));
    const int64_t at_once = distinct > half_shared_ / 2 ? processors_ : blocks_;
    return (time + (read - far) / kSharedBytes + far / speed) * ceil_div(tiles(lanes), at_once);
  }

  // Of a step as GEMMs, and launches for the groups between them.
  double stepwise_time(const Tasks& tasks) const {
    constexpr double kGemm = 12, kMultiplications = 1.2e5;  // for each processor
    double time = 0;
    Tasks group;
    const auto end_group = [&] {
      if (!group.empty()) time += best_for_one_step(group).second;
      group.clear();
    };
    for (const Task& task : tasks) {
      if (task.op != Op::kProduct) {
        group.push_back(task);
        continue;
      }
      end_group();
      const double speed = kMultiplications * processors_ * (is_half(operand_) ? 8 : 1);
      time +=
          std::max(kGemm * (1 + is_half(operand_)), task.work() / speed * greater(16, sequences_));
    }
    end_group();
    return time;
  }

 private:
  static int64_t widest(const Tasks& tasks) {
    int64_t most = 1;
    for (const Task& task : tasks) most = greater(most, task.work());
    return lesser(most, program::kMaxNodeWidth);
  }

  static double task_time(const Task& task, int lanes) {
    constexpr double kCommand = 0.1, kElement = 0.04;
    return kCommand + kElement * ceil_div(task.work(), lanes);
  }

  int64_t tiles(int lanes) const { return greater(1, ceil_div(sequences_, tile_rows(lanes))); }

  std::pair<RoutineShape, double> best_for_one_step(const Tasks& tasks) const {
    constexpr double kLaunch = 5;
    const auto time = [&](int lanes) {
      double sum = 0;
      for (const Task& task : tasks) sum += task_time(task, lanes);
      const std::vector<bool> cuts =
          lanes > kThreads ? find_barriers(tasks, lanes) : std::vector<bool>();
      return sum * ceil_div(tiles(lanes) * blocks_per_tile(lanes), blocks_) +
             kLaunch * (1 + std::count(cuts.begin(), cuts.end(), true));
    };
    const int64_t filling = power_of_two_from(blocks_ * kThreads / greater(1, sequences_) / 2 + 1);
    const int wide = greater(kWarp, lesser(filling, power_of_two_from(widest(tasks))));
    const int narrow = lesser(wide, kThreads);
    const double wide_time = time(wide), narrow_time = time(narrow);
    return {{wide_time < narrow_time ? wide : narrow, 1, half_shared_, false, false},
            std::min(wide_time, narrow_time)};
  }

  const int64_t sequences_;
  const Format operand_;
  // An H100's processor runs two blocks, each of which costs it 1 KB of shared memory.
  const int64_t processors_ = processors(), blocks_ = 2 * processors_;
  const int64_t shared_ = shared_limit(), half_shared_ = shared_ / 2 - 1024;
};

}  // namespace torch_ext::cuda::interpreter
