// What the forward and backward time loops share: one team's slice of the batch.
#pragma once

#include <vector>

#include "cpu/loop_weights.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {

// Calls body(group) on consecutive pieces of `range` no longer than `limit`.
template <class Body>
TE_INLINE void in_groups(Range range, int64_t limit, const Body& body) {
  for (int64_t first = range.begin; first < range.end; first += limit) {
    body(Range{first, lesser(first + limit, range.end)});
  }
}

// The rows of one step of a tensor, by sequence. All are null if the tensor is.
template <class U>
struct StepRows {
  U* first;
  int64_t stride;
  const int64_t* offsets;
  TE_INLINE U* operator[](int64_t b) const { return first + (offsets ? offsets[b] : b) * stride; }
};

template <class T, class Row>
struct Slice {
  // A cell passes over its rows several times, so it gets few enough to keep them in cache.
  static constexpr int kCellRows = 8;

  const Recurrence<T>& call;
  const Plan& plan;
  CellSteps<Row> cell;
  const Schedule& schedule;
  int direction;
  Range ranks;
  int members;
  int64_t steps;

  Slice(const Recurrence<T>& call, CellSteps<Row> cell, const Schedule& schedule, int direction,
        Range ranks, int members)
      : call(call),
        plan(call.plan),
        cell(cell),
        schedule(schedule),
        direction(direction),
        ranks(ranks),
        members(members),
        steps(ranks.size() ? schedule.length(ranks.begin) : 0) {}

  bool reversed() const { return call.reversed(direction); }
  // Steps are counted in the order in which this direction takes them.
  int64_t time(int64_t step) const { return reversed() ? steps - 1 - step : step; }
  Range alive(int64_t t) const { return schedule.alive(t, ranks); }

  bool cut_before(int64_t t, int64_t rank) const {
    return call.reset.data &&
           call.cut_before(direction, schedule.sequence(rank), t, schedule.length(rank));
  }

  template <class U>
  TE_INLINE StepRows<U> rows_of(const Steps<U>& tensor, int64_t t, int64_t start = 0) const {
    if (!tensor.data) return {};
    Batch in_place = call.batch;
    in_place.offsets = nullptr;
    return {in_place.at(tensor, 0, t) + start, tensor.sequence_stride, call.batch.offsets};
  }

  // This direction's part of a state's sequence.
  template <class Byte>
  TE_INLINE StepRows<Byte> state_rows(const Steps<Byte>& tensor, int part, int64_t t) const {
    return rows_of(tensor, t, direction * plan.states[part].width * sizeof(T));
  }

  TE_INLINE StepRows<const std::uint8_t> zoneout_rows(int64_t t) const {
    return rows_of(call.zoneout, t, direction * plan.widest_state);
  }

  T* saved_record(int64_t t, int64_t rank) const {
    return call.saved + (direction * call.batch.rows + schedule.row(t, rank)) * plan.record_width;
  }

  const bool* dropout_row(int64_t rank) const {
    return call.dropout_row(direction, schedule.sequence(rank));
  }

  // Calls body(the caller's row or null, where it starts among all the states, the share's units)
  // for each of a sequence's states.
  template <class U, class Body>
  void each_state(const States<U>& states, int64_t rank, Share share, const Body& body) const {
    using Typed = std::conditional_t<std::is_const_v<U>, const T, T>;
    for (int part = 0; part < plan.states.size; ++part) {
      Typed* data = static_cast<Typed*>(states.part[part]);
      body(data ? data + call.state_index(part, direction, schedule.sequence(rank)) : nullptr,
           plan.states[part].start, share.units<T>(plan.states[part].width));
    }
  }

  void load_state(T* state, const States<const void>& from, int64_t rank, Share share) const {
    each_state(from, rank, share, [&](const T* row, int start, Range units) {
      copy_or_zero(state + start, row, units);
    });
  }

  template <class U>
  void store_state(const States<U>& to, const T* state, int64_t rank, Share share) const {
    each_state(to, rank, share, [&](T* row, int start, Range units) {
      if (row) copy_or_zero(row, state ? state + start : nullptr, units);
    });
  }

  // Other members have just written parts of a product's first rows. Left to the product, those
  // lines would come from their caches one after another.
  void fetch_shared(const T* const* rows, int count, int64_t depth) const {
    constexpr int kMostLines = 48;
    for (int i = 0, lines = 0; members > 1 && i < count; ++i) {
      for (int64_t k = 0; k < depth && ++lines <= kMostLines; k += kLine<T>)
        __builtin_prefetch(rows[i] + k);
    }
  }

  // Whether the cell's work on a step is shared by rows, in a phase apart from the products.
  bool shares_rows() const { return plan.needs_whole_rows() && members > 1; }

  // One member's part of the cell's work for step t. Rows are filled where they lie, since copying
  // one would wait for its fields' stores.
  template <class FillRow>
  TE_INLINE void run_cell(int64_t t, int stage, int member, const FillRow& fill_row) const {
    Range mine = alive(t);
    Share share{member, members};
    if (shares_rows()) {
      const Range part = split(mine.size(), member, members);
      mine = {mine.begin + part.begin, mine.begin + part.end};
      share = {0, 1};
    }
    in_groups(mine, kCellRows, [&](Range group) TE_LAMBDA {
      Row rows[kCellRows];
      for (int i = 0; i < group.size(); ++i) fill_row(group.begin + i, rows[i]);
      cell.run(cell.cells, direction, stage,
               {plan, call.weights[direction], rows, int(group.size()), share});
    });
  }
};

// One Loop per direction and slice.
template <class Loop>
class Slices {
 public:
  template <class T, class Row, class... Extra>
  Slices(const Recurrence<T>& call, CellSteps<Row> cell, const Schedule& schedule,
         const Extra&... extra)
      : division_(divide_work(call.plan, schedule, call.directions,
                              operand_format<T>(call.precision), call.precision.packed,
                              call.saved)) {
    const std::vector<int64_t> bounds = schedule.slice_bounds(division_.slices);
    weights_.reserve(call.directions * division_.slices);
    loops_.reserve(call.directions * division_.slices);
    for (int direction = 0; direction < call.directions; ++direction) {
      for (int slice = 0; slice < division_.slices; ++slice) {
        if (slice == 0 || !shares_weights())
          weights_.emplace_back(call, schedule, direction, division_);
        loops_.emplace_back(call, cell, schedule, direction,
                            Range{bounds[slice], bounds[slice + 1]}, division_.members,
                            weights_.back(), extra...);
      }
    }
  }

  // Calls loop.run(member, arguments...) for every member of every loop, in one parallel region.
  template <class... Arguments>
  void run(const Arguments&... arguments) {
    const int slices = division_.slices, members = division_.members;
    const bool packs = !std::exchange(has_run_, true) && weights_[0].packed_bytes() > 0;
    if (packs && shares_weights()) {
      parallel(loops_.size() * members, [&](int64_t task) {
        weights_[task / members / slices].pack(task % members, task / members % slices, slices);
      });
    }
    std::vector<Team> teams;
    for (size_t i = 0; i < loops_.size(); ++i) teams.emplace_back(members);
    parallel(loops_.size() * members, [&](int64_t task) {
      Team::Member self(teams[task / members], task % members);
      if (packs && !shares_weights()) {
        self.phase([&](int member) { weights_[task / members].pack(member, 0, 1); });
      }
      loops_[task / members].run(self, arguments...);
    });
  }

 private:
  // Weights that fit a core's own cache are packed there sooner than they come from another's.
  bool shares_weights() const {
    return division_.slices > 1 && weights_[0].packed_bytes() > kOwnCacheBytes * division_.members;
  }

  Division division_;
  std::vector<typename Loop::Weights> weights_;
  std::vector<Loop> loops_;
  bool has_run_ = false;
};

}  // namespace torch_ext::cpu
