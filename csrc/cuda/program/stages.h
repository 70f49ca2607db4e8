// Cuts a phase's tasks into launches, and chooses the form of the time loop.
#pragma once

#include "cuda/driver_setting.h"
#include "cuda/program/shapes.h"

namespace torch_ext::cuda::interpreter {

class Stages {
 public:
  Stages(const Sequences& sequences, const Shapes& shapes, Memory& memory,
         std::function<Stage(const Task&)> heavy_stage)
      : sequences_(sequences),
        shapes_(shapes),
        memory_(memory),
        heavy_stage_(std::move(heavy_stage)) {}

  std::vector<Stage> outside_loop(const Tasks& tasks) {
    return gemms_and_groups(tasks, [&](const Tasks& group) {
      return shapes_.outside_loop(group, memory_.extent.parts);
    });
  }

  Stage loop(const Tasks& tasks) {
    const std::string_view setting = driver_setting();
    if (tasks.empty()) return [](Range, int64_t) {};
    if (setting != "stepwise") {
      const std::optional<RoutineShape> shape = shapes_.whole_loop(tasks);
      TE_CHECK(shape || setting == "auto", "TORCH_EXT_CUDA_DRIVER=", setting, " needs at most ",
               most_commands(shared_limit()), " operations in a cell's time loop, got ",
               tasks.size());
      if (shape && (setting != "auto" ||
                    shapes_.loop_time(tasks, shape->lanes) <= shapes_.stepwise_time(tasks))) {
        return Routine(tasks, *shape, sequences_, memory_);
      }
    }
    const auto shape_of = [&](const Tasks& group) { return shapes_.one_step(group); };
    return [stages = gemms_and_groups(tasks, shape_of), backward = sequences_.backward](
               Range steps, int64_t window_begin) {
      for (int64_t turn = 0; turn < steps.size(); ++turn) {
        const int64_t step = backward ? steps.end - 1 - turn : steps.begin + turn;
        for (const Stage& stage : stages) stage({step, step + 1}, window_begin);
      }
    };
  }

 private:
  // A GEMM adds only to its own result, so any other addend goes to the next group.
  std::vector<Stage> gemms_and_groups(const Tasks& tasks,
                                      const std::function<RoutineShape(const Tasks&)>& shape_of) {
    std::vector<Stage> stages;
    Tasks group, additions;
    const auto take_additions = [&] {
      group.insert(group.end(), additions.begin(), additions.end());
      additions.clear();
    };
    const auto end_group = [&] {
      if (!group.empty()) stages.push_back(Routine(group, shape_of(group), sequences_, memory_));
      group.clear();
    };
    for (Task task : tasks) {
      bool needs_additions = !program::is_heavy(task.op);
      task.each_touch([&](int buffer, auto...) {
        for (const Task& each : additions) needs_additions |= each.result.buffer == buffer;
      });
      if (needs_additions) take_additions();
      if (!program::is_heavy(task.op)) {
        group.push_back(task);
        continue;
      }
      end_group();
      program::Access& addend = task.operands[2];
      if (addend.buffer >= 0 &&
          (addend.buffer != task.result.buffer || addend.offset != task.result.offset)) {
        const int64_t inner = task.loops.inner;
        const program::Access sums{task.result.buffer, task.result.offset, {inner, 0, 1}};
        additions.push_back(map_task(Op::kAdd, {task.loops.outer, 1, inner}, task.result, sums,
                                     std::exchange(addend, {})));
      }
      stages.push_back(heavy_stage_(task));
    }
    take_additions();
    end_group();
    return stages;
  }

  const Sequences& sequences_;
  const Shapes& shapes_;
  Memory& memory_;
  const std::function<Stage(const Task&)> heavy_stage_;
};

}  // namespace torch_ext::cuda::interpreter
