// What the forward and backward time loops share: one team's slice of the batch.
#pragma once

#include <vector>

#include "core/recurrent.h"
#include "cpu/gemm.h"
#include "cpu/schedule.h"
#include "cpu/simd_math.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {

// One team member's part of any row of units.
struct Share {
  int member, members;

  // Cut at cache lines, so that members do not write to the same one.
  template <class T>
  Range units(int64_t width) const {
    return split(width, member, members, 64 / sizeof(T));
  }
};

template <class T>
struct WholeRow {
  template <class Body>
  TE_INLINE void each(int width, const Body& body) const {
    each_vector<T>({0, width}, body);
  }

  template <class Term>
  TE_INLINE T sum(int width, const Term& term) const {
    Vec<T> total{};
    each(width, [&](auto at) TE_LAMBDA { total += at.masked(term(at)); });
    return sum_lanes<T>(total);
  }

  template <class Body>
  TE_INLINE void once(const Body& body) const {
    body();
  }
};

// The `rows` of cells/cell.h.
template <class T, class Row>
struct RowGroup {
  const Row* rows;
  int count;
  Share share;

  template <class Body>
  TE_INLINE void each_unit(int width, const Body& body) const {
    const Range units = share.units<T>(width);
    for (int i = 0; i < count; ++i) {
      const Row row = rows[i];
      each_vector<T>(units, [&](auto at) TE_LAMBDA { body(row, at); });
    }
  }

  template <class Body>
  TE_INLINE void each_row(const Body& body) const {
    for (int i = 0; i < count; ++i) body(rows[i], WholeRow<T>{});
  }
};

// Calls body(group) on consecutive pieces of `range` no longer than `limit`.
template <class Body>
TE_INLINE void in_groups(Range range, int64_t limit, const Body& body) {
  for (int64_t first = range.begin; first < range.end; first += limit) {
    body(Range{first, lesser(first + limit, range.end)});
  }
}

template <class Cell>
struct Slice {
  using T = typename Cell::Scalar;

  // A cell passes over its rows several times, so it gets few enough to keep them in cache.
  static constexpr int kCellRows = 8;

  const Recurrence<Cell>& call;
  const Plan& plan;
  const Cell& cell;
  const Schedule& schedule;
  int direction;
  Range ranks;
  int members;
  int64_t steps;

  Slice(const Recurrence<Cell>& call, const Schedule& schedule, int direction, Range ranks,
        int members)
      : call(call),
        plan(call.plan),
        cell(call.cells[direction]),
        schedule(schedule),
        direction(direction),
        ranks(ranks),
        members(members),
        steps(ranks.size() ? schedule.length(ranks.begin) : 0) {}

  bool reversed() const { return call.reversed(direction); }
  int64_t time(int64_t visit) const { return reversed() ? steps - 1 - visit : visit; }
  Range alive(int64_t t) const { return schedule.alive(t, ranks); }

  bool cut_before(int64_t t, int64_t rank) const {
    return call.cut_before(direction, schedule.sequence(rank), t, schedule.length(rank));
  }

  T* saved_record(int64_t t, int64_t rank) const {
    return call.saved + (direction * call.batch.rows + schedule.row(t, rank)) * plan.record_width;
  }

  // Between a caller's separate h and c, and a row that holds one after the other.
  void load_state(T* state, const States<const T>& from, int64_t rank, Share share) const {
    for (int part = 0; part < 2; ++part) {
      copy_or_zero(state + part * plan.outputs,
                   call.state_row(from, part, direction, schedule.sequence(rank)),
                   share.units<T>(plan.state_width(part)));
    }
  }

  void store_state(const States<T>& to, const T* state, int64_t rank, Share share) const {
    for (int part = 0; part < 2; ++part) {
      if (T* row = call.state_row(to, part, direction, schedule.sequence(rank))) {
        copy_or_zero(row, state + part * plan.outputs, share.units<T>(plan.state_width(part)));
      }
    }
  }

  // Whether the cell's work on a step is shared by rows, in a phase apart from the products.
  bool shares_rows() const { return plan.needs_whole_rows && members > 1; }

  // Calls apply(rows) on one member's part of the cell's work for step t.
  template <class MakeRow, class Apply>
  TE_INLINE void run_cell(int64_t t, int member, const MakeRow& make_row,
                          const Apply& apply) const {
    using Row = decltype(make_row(0));
    Range mine = alive(t);
    Share share{member, members};
    if (shares_rows()) {
      const Range part = split(mine.size(), member, members);
      mine = {mine.begin + part.begin, mine.begin + part.end};
      share = {0, 1};
    }
    in_groups(mine, kCellRows, [&](Range group) TE_LAMBDA {
      Row rows[kCellRows];
      for (int i = 0; i < group.size(); ++i) rows[i] = make_row(group.begin + i);
      apply(RowGroup<T, Row>{rows, int(group.size()), share});
    });
  }
};

// One Loop per direction and slice.
template <class Loop>
class Slices {
 public:
  template <class Cell, class... Extra>
  Slices(const Recurrence<Cell>& call, const Schedule& schedule, const Extra&... extra)
      : division_(
            divide_work(call.plan, schedule, call.directions, sizeof(typename Cell::Scalar))) {
    const std::vector<int64_t> bounds = schedule.slice_bounds(division_.slices);
    loops_.reserve(call.directions * division_.slices);
    for (int direction = 0; direction < call.directions; ++direction) {
      for (int slice = 0; slice < division_.slices; ++slice) {
        loops_.emplace_back(call, schedule, direction, Range{bounds[slice], bounds[slice + 1]},
                            division_.members, extra...);
      }
    }
  }

  // Calls loop.run(member, arguments...) for every member of every loop, in one parallel region.
  template <class... Arguments>
  void run(const Arguments&... arguments) {
    const int members = division_.members;
    std::vector<Team> teams;
    for (size_t i = 0; i < loops_.size(); ++i) teams.emplace_back(members);
    parallel(loops_.size() * members, [&](int64_t task) {
      Team::Member self(teams[task / members], task % members);
      loops_[task / members].run(self, arguments...);
    });
  }

 private:
  Division division_;
  std::vector<Loop> loops_;
};

}  // namespace torch_ext::cpu
