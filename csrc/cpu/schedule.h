// Which rows a recurrent call computes, and how they are shared among threads.
#pragma once

#include <vector>

#include "core/batch.h"
#include "core/plan.h"
#include "core/precision.h"

namespace torch_ext::cpu {

// Sequences ranked longest first, so that those alive at a step are a prefix of the ranks. The live
// rows are numbered step by step, which is the order of the saved records.
class Schedule {
 public:
  explicit Schedule(const Batch& batch);

  int64_t sequences() const { return sequences_; }
  int64_t steps() const { return steps_; }
  int64_t live_rows() const { return row(steps_, 0); }
  int64_t sequence(int64_t rank) const { return ranked_.empty() ? rank : ranked_[rank].sequence; }
  int64_t length(int64_t rank) const { return ranked_.empty() ? steps_ : ranked_[rank].length; }
  int64_t row(int64_t t, int64_t rank) const {
    return (first_rows_.empty() ? t * sequences_ : first_rows_[t]) + rank;
  }

  // The part of `ranks` that is alive at step t.
  Range alive(int64_t t, Range ranks) const {
    return {ranks.begin, greater(ranks.begin, lesser(ranks.end, row(t + 1, 0) - row(t, 0)))};
  }

  // Cuts the ranks into slices with about equally many rows; returns slices + 1 bounds.
  std::vector<int64_t> slice_bounds(int64_t slices) const;

  // The address of each live row of a tensor, in row order.
  template <class T>
  std::vector<T*> addresses(const Batch& batch, const Steps<T>& tensor) const {
    std::vector<T*> result;
    result.reserve(live_rows());
    for (int64_t t = 0; t < steps_; ++t) {
      const int64_t count = alive(t, {0, sequences_}).end;
      for (int64_t rank = 0; rank < count; ++rank) {
        result.push_back(batch.at(tensor, sequence(rank), t));
      }
    }
    return result;
  }

 private:
  struct Ranked {
    int64_t sequence, length;
  };

  int64_t sequences_, steps_;
  std::vector<Ranked> ranked_;  // both are empty when all lengths are equal
  std::vector<int64_t> first_rows_;
};

constexpr int64_t kOwnCacheBytes = 768 << 10;  // of weights that stay in a core's second cache

// Each direction's batch is cut into `slices`; each slice's units into `members`, a team.
struct Division {
  int slices = 1, members = 1;
};

Division divide_work(const Plan& plan, const Schedule& schedule, int directions, Format operand,
                     bool packed, bool saves);

}  // namespace torch_ext::cpu
