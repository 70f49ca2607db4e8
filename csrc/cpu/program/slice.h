// Takes some sequences through all their steps of a step program.
#pragma once

#include "cpu/flags.h"
#include "cpu/linear.h"
#include "cpu/program/division.h"
#include "cpu/program/uniform.h"
#include "program/arithmetic.h"

namespace torch_ext::cpu {

// Steps count in the order of running, so in reverse step 0 is each sequence's last frame. A
// slice's rows are numbered step by step, and its sequences from zero, longest first.
template <class T>
class ProgramSlice {
  using Area = program::Area;
  using Op = program::Op;
  using Segment = program::Segment;

 public:
  ProgramSlice(const program::Call<T>& call, const Schedule& schedule,
               const UniformValues<T>& uniform, ProgramDivision division, Range ranks,
               int64_t first_recorded, bool is_first)
      : call_(call),
        plan_(uniform.plan),
        schedule_(schedule),
        ranks_(ranks),
        members_(division.members),
        shares_loop_(division.shares_loop),
        steps_(ranks.size() ? schedule.length(ranks.begin) : 0),
        team_(members_),
        places_(uniform.places),
        matrices_(uniform.matrices) {
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) rows_ += schedule.length(rank);
    span_capacity_ = lesser(rows_, span_capacity(plan_, ranks.size(), sizeof(T)));
    block_capacity_ = lesser(span_capacity_, block_capacity(plan_, sizeof(T)));
    place_buffers(first_recorded);
    place_heavy_sums(is_first);
    for (int share = 0; share < members_; ++share) prepare_share(share);
  }

  int64_t rows() const { return rows_; }
  int failure() const { return failure_.load(); }  // a slot of program::kFailures, or -1

  // A member adds to a light total in memory of its own, and to a heavy one in the first member's.
  void list_sums(const program::Reduction& total, std::vector<const T*>& sums) const {
    for (int share = 0; share < (total.heavy ? 1 : members_); ++share) {
      sums.push_back(shares_[share].places[total.sums].data);
    }
  }

  // Before another run.
  void rewind() {
    team_.rewind();
    failure_.store(-1, std::memory_order_relaxed);
  }

  void run(int index) {
    Team::Member member(team_, index);
    member.phase([&](int share) { begin(share); });
    for (Span span = first_span(); advance(span);) {
      run_outside(program::kBefore, span, member);
      if (shares_loop_) {
        each_step(span, [&](const Step& step) { run_step_together(step, member); });
      } else {
        member.phase([&](int share) {
          if (share == 0) each_step(span, [&](const Step& step) { run_step_alone(step); });
        });
      }
      run_outside(program::kAfter, span, member);
    }
    member.phase([&](int share) { finish(share); });
  }

 private:
  struct Span {
    Range steps, rows;
  };

  // Adjacent rows, the first of which is in step `number`.
  struct Step {
    int64_t number;
    Block rows;
  };

  struct Share {
    std::vector<Rows<T>> places;
    std::vector<Bound<T>> code;
    std::vector<Operand<T>> matrices;  // its columns of each, when a team shares them
    std::vector<Range> columns;
    mutable std::vector<char> has_added;  // by instruction: whether a dot total has its first terms
  };

  int64_t alive(int64_t step) const { return schedule_.alive(step, ranks_).size(); }
  int64_t sequence(int64_t own) const { return schedule_.sequence(ranks_.begin + own); }
  int64_t frame(int64_t own, int64_t step) const {
    return call_.reverse ? schedule_.length(ranks_.begin + own) - 1 - step : step;
  }

  void place_buffers(int64_t first_recorded) {
    const std::vector<int64_t> offsets = program::record_offsets(plan_, call_.batch.rows);
    for (size_t index = 0; index < places_.size(); ++index) {
      const auto [area, slot, width] = plan_.buffers[index];
      if (area < Area::kConstant) continue;
      const Numbering numbering = area <= Area::kStep     ? kBySequence
                                  : area == Area::kSpan   ? kInSpan
                                  : area == Area::kRecord ? kInRecord
                                                          : kUnnumbered;
      T* data =
          area == Area::kRecord ? call_.record + offsets[index] + first_recorded * width : nullptr;
      places_[index] = {data, width, numbering};
      if (area == Area::kCarry) carries_.push_back(index);
    }
    rooms_.emplace_back(plan_, places_, [&](const program::Buffer& buffer) {
      const bool by_sequence = Area::kConstant <= buffer.area && buffer.area <= Area::kStep;
      return by_sequence ? ranks_.size() : buffer.area == Area::kSpan ? span_capacity_ : 0;
    });
  }

  // Those of the first slice lie where the total belongs, which spares a pass over each weight.
  void place_heavy_sums(bool is_first) {
    if (!is_first) {
      rooms_.emplace_back(plan_, places_,
                          [&](const program::Buffer& each) { return holds_sums(each, true); });
    }
    for (const program::Reduction& total : plan_.reductions) {
      if (is_first && total.heavy) places_[total.sums] = place_of(places_, total.result);
    }
  }

  bool holds_sums(const program::Buffer& buffer, bool heavy) const {
    return buffer.area == Area::kSums && plan_.reductions[buffer.slot].heavy == heavy;
  }

  void prepare_share(int index) {
    Share& share = shares_.emplace_back(Share{places_});
    rooms_.emplace_back(plan_, share.places, [&](const program::Buffer& buffer) {
      return buffer.area == Area::kBlock ? block_capacity_ : 0;
    });
    sums_.emplace_back(plan_, share.places,
                       [&](const program::Buffer& each) { return holds_sums(each, false); });
    share.has_added.resize(plan_.reductions.empty() ? 0 : plan_.code.size());
    share.code.reserve(plan_.code.size());
    for (const program::Instruction& code : plan_.code)
      share.code.push_back(bound_to(share.places, code));
    if (members_ == 1) return;
    share.matrices = matrices_;
    for (size_t i = 0; i < matrices_.size(); ++i) {
      share.columns.push_back(split(plan_.code[i].loops.inner, index, members_, kLine<T>));
      share.matrices[i].keep_columns(share.columns.back());
    }
  }

  // Calls body(buffer, the slice's row, that row's offset in a tensor) for a share's sequences.
  template <class Body>
  void each_sequence_row(int share, const Body& body) const {
    const Range own = split(ranks_.size(), share, members_);
    for (size_t index = 0; index < places_.size(); ++index) {
      const program::Buffer& buffer = plan_.buffers[index];
      if (buffer.area < Area::kConstant || buffer.area > Area::kCarry) continue;
      for (int64_t i = own.begin; i < own.end; ++i) {
        body(buffer, places_[index].data + i * buffer.width, sequence(i) * buffer.width);
      }
    }
  }

  void begin(int share) const {
    sums_[share].clear();
    for (const Bound<T>& bound : shares_[share].code) {
      const program::Instruction& code = *bound.instruction;
      if (code.op != Op::kPutTotal && (code.op != Op::kDotTotal || rows_ > 0)) continue;
      zero(bound.result.data, split(plan_.buffers[code.result.buffer].width, share, members_));
    }
    each_sequence_row(share, [&](const program::Buffer& buffer, T* row, int64_t offset) {
      const T* from = buffer.area == Area::kCarry      ? call_.carried_in[buffer.slot]
                      : buffer.area == Area::kConstant ? call_.constants[buffer.slot]
                                                       : nullptr;
      copy_or_zero(row, from ? from + offset : nullptr, {0, buffer.width});
    });
  }

  void finish(int share) const {
    each_sequence_row(share, [&](const program::Buffer& buffer, const T* row, int64_t offset) {
      if (buffer.area == Area::kConstant) return;
      const auto& results = buffer.area == Area::kCarry ? call_.carried_out : call_.d_constants;
      copy_or_zero(results[buffer.slot] + offset, row, {0, buffer.width});
    });
  }

  Span first_span() const {
    return call_.backward() ? Span{{steps_, steps_}, {rows_, rows_}} : Span{};
  }

  bool advance(Span& span) const {
    Range &steps = span.steps, &rows = span.rows;
    if (call_.backward()) {
      span = {{steps.begin, steps.begin}, {rows.begin, rows.begin}};
      while (steps.begin > 0 && rows.size() + alive(steps.begin - 1) <= span_capacity_) {
        rows.begin -= alive(--steps.begin);
      }
    } else {
      span = {{steps.end, steps.end}, {rows.end, rows.end}};
      while (steps.end < steps_ && rows.size() + alive(steps.end) <= span_capacity_) {
        rows.end += alive(steps.end++);
      }
    }
    return steps.size() > 0;
  }

  template <class Body>
  void each_step(const Span& span, const Body& body) const {
    const bool backward = call_.backward();
    int64_t row = backward ? span.rows.end : span.rows.begin;
    for (int64_t i = 0; i < span.steps.size(); ++i) {
      const int64_t number = backward ? span.steps.end - 1 - i : span.steps.begin + i;
      const int64_t count = alive(number);
      if (backward) row -= count;
      body(Step{number, {{0, 0, row - span.rows.begin, row}, count}});
      if (!backward) row += count;
    }
  }

  // Some of the rows, which may lie in later steps.
  Step part_of(Step whole, Range some) const {
    int64_t (&first)[kNumberings] = whole.rows.first;
    for (int numbering = kBySequence; numbering < kNumberings; ++numbering)
      first[numbering] += some.begin;
    while (some.size() && first[kBySequence] >= alive(whole.number)) {
      first[kBySequence] -= alive(whole.number++);
    }
    whole.rows.count = some.size();
    return whole;
  }

  void run_outside(program::Phase phase, const Span& span, Team::Member& member) const {
    const Step all{span.steps.begin, {{0, 0, 0, span.rows.begin}, span.rows.size()}};
    for (const Segment& segment : plan_.segments[phase]) {
      member.phase([&](int share) {
        if (!segment.by_sequence) return run_share(segment, all, share, members_);
        // A sequence stays with one member, which may add to its constants' gradients.
        each_step(span, [&](const Step& step) {
          const Range own = split(ranks_.size(), share, members_);
          if (segment.heavy) return run_share(segment, step, share, members_);
          const int64_t count = step.rows.count;
          run_light(segment, part_of(step, {lesser(own.begin, count), lesser(own.end, count)}),
                    shares_[share]);
        });
      });
    }
  }

  void run_step_alone(const Step& step) const {
    if (call_.reset.data && !call_.backward()) restart(step);
    for (const Segment& segment : plan_.segments[program::kLoop]) run_share(segment, step, 0, 1);
    if (call_.reset.data && call_.backward()) restart(step);
  }

  void run_step_together(const Step& step, Team::Member& member) const {
    const auto restart_own = [&](int share) {
      restart(part_of(step, split(step.rows.count, share, members_)));
    };
    if (call_.reset.data && !call_.backward()) member.phase(restart_own);
    for (const Segment& segment : plan_.segments[program::kLoop]) {
      member.phase([&](int share) { run_share(segment, step, share, members_); });
    }
    if (call_.reset.data && call_.backward()) member.phase(restart_own);
  }

  // Where a sequence is cut before this step, sets its state, or hands on the state's gradient.
  void restart(const Step& step) const {
    const int64_t first = step.rows.first[kBySequence];
    if (call_.reverse && step.number == 0) return;
    for (int64_t own = first; own < first + step.rows.count; ++own) {
      const int64_t b = sequence(own);
      if (!*call_.batch.at(call_.reset, b, frame(own, step.number) + call_.reverse)) continue;
      for (const int index : carries_) {
        const int64_t slot = plan_.buffers[index].slot, width = plan_.buffers[index].width;
        T* carry = places_[index].data + own * width;
        if (T* sum = call_.backward() ? call_.d_restarts[slot] : nullptr) {
          for (int64_t i = 0; i < width; ++i) sum[b * width + i] += carry[i];
        }
        const T* from = call_.backward() ? nullptr : call_.restarts[slot];
        copy_or_zero(carry, from ? from + b * width : nullptr, {0, width});
      }
    }
  }

  void run_share(const Segment& segment, const Step& step, int share, int shares) const {
    const Share& own = shares_[share];
    if (!segment.heavy) {
      return run_light(
          segment, shares == 1 ? step : part_of(step, split(step.rows.count, share, shares)), own);
    }
    const Bound<T>& bound = own.code[segment.begin];
    const program::Loops& loops = bound.instruction->loops;
    if (bound.instruction->op == Op::kDotTotal) {
      add_outer_products(bound, step.rows, split(loops.outer, share, shares, kLanes<T>),
                         std::exchange(own.has_added[segment.begin], true));
    } else if (bound.instruction->op == Op::kPutTotal) {
      if (share == 0) bound.run(bound, step.rows);
    } else if (shares == 1) {
      run_product(bound, step, matrices_[segment.begin], {0, loops.inner});
    } else {
      run_product(bound, step, own.matrices[segment.begin], own.columns[segment.begin]);
    }
  }

  void run_light(const Segment& segment, Step rest, const Share& own) const {
    const Bound<T>*first = own.code.data() + segment.begin, *end = own.code.data() + segment.end;
    while (rest.rows.count > 0) {
      Step block = rest;
      block.rows.count = lesser(rest.rows.count, block_capacity_);
      for (const Bound<T>* bound = first; bound < end; ++bound) {
        bound->run ? bound->run(*bound, block.rows) : run_with_tensors(*bound, block);
      }
      if (block.rows.count == rest.rows.count) return;
      rest = part_of(rest, {block.rows.count, rest.rows.count});
    }
  }

  void run_with_tensors(const Bound<T>& bound, const Step& block) const {
    const program::Instruction& code = *bound.instruction;
    const Rows<T>& values = program::is_source(code.op) ? bound.result : bound.operands[0];
    const Range all{0, code.loops.inner};
    T* row = values.of(block.rows);
    int64_t step = block.number, own = block.rows.first[kBySequence], count = alive(step);
    for (int64_t i = 0; i < block.rows.count; ++i, ++own, row += values.stride) {
      if (own == count) own = 0, count = alive(++step);
      const int64_t b = sequence(own), t = frame(own, step);
      if (code.op == Op::kInput || code.op == Op::kDOutput) {
        const Steps<const T>& from =
            (code.op == Op::kInput ? call_.inputs : call_.d_outputs)[code.slot];
        copy_or_zero(row, from.data ? call_.batch.at(from, b, t) : nullptr, all);
      } else if (code.op == Op::kNoise) {
        draw(program::Noise(*call_.seed, code.slot, b, t), row, all);
      } else if (code.op == Op::kRequire) {
        if (std::find(row, row + all.end, T(0)) != row + all.end) failure_ = code.slot;
      } else {
        copy_or_zero(call_.batch.at(call_.results[code.slot], b, t), row, all);
      }
    }
  }

  static void draw(const program::Noise& noise, T* row, Range all) {
    using Words = typename NarrowVector<std::uint32_t, kLanes<T>>::type;
    using Integers = typename NarrowVector<std::int32_t, kLanes<T>>::type;
    Words lanes;
    for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
    each_vector<T>(all, [&](auto at) TE_LAMBDA {
      const Integers bits = (Integers)noise.bits(lanes + std::uint32_t(at.index));
      at.store(row, __builtin_convertvector(bits, Vec<T>) * T(program::Noise::kScale));
    });
  }

  static void run_product(const Bound<T>& bound, const Step& step, const Operand<T>& matrix,
                          Range columns) {
    const program::Instruction& code = *bound.instruction;
    const program::Access &a_at = code.operands[0], &addend_at = code.operands[2];
    const bool adds = addend_at.buffer >= 0;
    const bool copies = adds && bound.operands[2].data != bound.result.data;
    GemmOptions<T> options{adds};
    options.backwards = step.number % 2;
    const Block& rows = step.rows;
    const T* a[kRowBlock];
    T* c[kRowBlock];
    int count = 0;
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t o = 0; o < code.loops.outer; ++o) {
        a[count] =
            bound.operands[0].of(rows) + row * bound.operands[0].stride + o * a_at.strides[0];
        T* to = c[count] = bound.result.of(rows) + row * bound.result.stride + o * code.loops.inner;
        if (copies) {
          const T* from = bound.operands[2].of(rows) + row * bound.operands[2].stride +
                          o * addend_at.strides[0];
          const int64_t stride = addend_at.strides[2];
          if (stride == 1) copy_or_zero(to, from, columns);
          for (int64_t i = columns.begin; stride != 1 && i < columns.end; ++i)
            to[i] = from[i * stride];
        }
        if (++count == kRowBlock) multiply<T>(std::exchange(count, 0), {a}, matrix, {c}, options);
      }
    }
    multiply<T>(count, {a}, matrix, {c}, options);
  }

  void add_outer_products(const Bound<T>& bound, const Block& rows, Range units,
                          bool accumulate) const {
    const program::Instruction& code = *bound.instruction;
    const int64_t depth = code.loops.depth;
    const auto matrix = [&](int k, int64_t width) -> RowMatrix<const T> {
      const T* first = bound.operands[k].of(rows);
      const int64_t stride = bound.operands[k].stride, step = code.operands[k].strides[1];
      if (depth == 1) return {[=](int64_t i) { return first + i * stride; }, width};
      return {[=](int64_t i) { return first + i / depth * stride + i % depth * step; }, width};
    };
    if (units.size() == 0) return;
    add_weight_gradient<T>(operand_format<T>(call_.precision), {0, rows.count * depth}, units,
                           matrix(0, code.loops.outer), matrix(1, code.loops.inner),
                           bound.result.data, accumulate);
  }

  const program::Call<T>& call_;
  const program::Plan& plan_;
  const Schedule& schedule_;
  const Range ranks_;
  const int members_;
  const bool shares_loop_;
  const int64_t steps_;
  int64_t rows_ = 0, span_capacity_, block_capacity_;
  Team team_;
  std::vector<Rows<T>> places_;
  const std::vector<Operand<T>>& matrices_;
  std::vector<int> carries_;  // buffers
  std::vector<Room<T>> rooms_, sums_;
  std::vector<Share> shares_;
  mutable std::atomic<int> failure_{-1};
};

}  // namespace torch_ext::cpu
