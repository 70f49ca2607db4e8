// Room for backward's gradient rows of one span of steps. Reusing it for every span keeps the rows
// in cache and the peak memory low.
#pragma once

#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {

template <class T>
class GradientRows {
 public:
  // The odd number of cache lines keeps consecutive rows out of each other's cache sets.
  GradientRows(const Plan& plan, int directions, const Schedule& schedule)
      : stride_((ceil_div(plan.gradient_width, kLine<T>) | 1) * kLine<T>) {
    const int64_t wanted =
        runtime::thread_count() * greater(kLeastRows, kBytes / (stride_ * sizeof(T)));
    const int64_t even =
        ceil_div(schedule.live_rows(), greater(1, ceil_div(schedule.live_rows(), wanted)));
    for (int64_t t = 1; t <= schedule.steps(); ++t) {
      const int64_t rows = schedule.row(t, 0) - schedule.row(bounds_.back(), 0);
      if (rows < even && t < schedule.steps()) continue;
      bounds_.push_back(t);
      capacity_ = greater(capacity_, rows);
    }
    if (bounds_.size() == 1) bounds_.push_back(0);
    memory_ = Scratch<T>(directions * capacity_ * stride_);
  }

  int64_t rounds() const { return bounds_.size() - 1; }

  // The steps that a direction's backward pass covers in this round.
  Range span(bool reversed, int64_t round) const {
    const int64_t index = reversed ? round : rounds() - 1 - round;
    return {bounds_[index], bounds_[index + 1]};
  }

  int64_t stride() const { return stride_; }
  T* row(int direction, int64_t index) const {
    return memory_.data() + (direction * capacity_ + index) * stride_;
  }

 private:
  // Per thread. A span reads and writes all the weights' gradients, which few rows would not repay.
  static constexpr int64_t kLeastRows = 256, kBytes = 256 << 10;

  int64_t stride_, capacity_ = 0;
  std::vector<int64_t> bounds_{0};
  Scratch<T> memory_;
};

}  // namespace torch_ext::cpu
