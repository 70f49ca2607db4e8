// A plan's instructions as the interpreter's lanes will run them: what each touches, and where
// the lanes must wait for each other.
#pragma once

#include <map>

#include "cuda/program/memory.h"

namespace torch_ext::cuda::interpreter {

struct Task : program::Instruction {
  bool only_at_cuts = false;
  SequenceTensor tensor = {};

  bool folds() const { return op == Op::kDot || op == Op::kMax; }

  int64_t result_size() const {
    const bool drops_depth = folds() || op == Op::kProduct || op == Op::kTake;
    return (op == Op::kPut ? 1 : loops.outer) * (drops_depth ? 1 : loops.depth) * loops.inner;
  }

  int64_t work() const { return loops.outer * (op == Op::kTake ? 1 : loops.depth) * loops.inner; }

  // The stride with which an operand follows the three loops taken as one, or -1.
  int64_t flat_stride(int operand) const {
    const int64_t* strides = operands[operand].strides;
    const int64_t counts[] = {loops.outer, loops.depth, loops.inner};
    int64_t stride = -1, elements = 1;
    for (int loop = 2; loop >= 0; elements *= counts[loop--]) {
      if (counts[loop] == 1) continue;
      if (stride < 0) stride = strides[loop];
      if (strides[loop] != stride * elements) return -1;
    }
    return stride < 0 ? 1 : stride;
  }

  // Calls body(buffer, elements, writes, in_order), where the last says that element e of those is
  // touched only by the lane that works on element e. A product's matrix is not among them.
  template <class Body>
  void each_touch(const Body& body) const {
    const bool by_element = program::is_map(op) || program::is_sink(op);
    for (int k = 0; k < 3; ++k) {
      const program::Access& at = operands[k];
      if (at.buffer < 0 || (op == Op::kProduct && k == 1)) continue;
      const int64_t last = at.offset + (loops.outer - 1) * at.strides[0] +
                           (loops.depth - 1) * at.strides[1] + (loops.inner - 1) * at.strides[2];
      body(at.buffer, Range{at.offset, last + 1}, false, by_element && flat_stride(k) == 1);
    }
    if (result.buffer < 0) return;
    const bool in_order = folds() ? result_size() == 1 : op != Op::kProduct && op != Op::kCumsum;
    body(result.buffer, Range{result.offset, result.offset + result_size()}, true, in_order);
  }
};

using Tasks = std::vector<Task>;

inline Task map_task(Op op, program::Loops loops, program::Access result, program::Access a,
                     program::Access b = {}) {
  return {{op, 0, 0, loops, result, {a, b}}};
}

// Which tasks touch what another lane has touched since the last barrier, one of them by writing.
inline std::vector<bool> find_barriers(const Tasks& tasks, int lanes) {
  struct Touch {
    Range elements;
    bool writes;
    int64_t owner;  // lane 0's elements, modulo the lanes; or -1
  };
  const auto touch = [&](Range elements, bool writes, bool in_order) {
    return Touch{elements, writes, in_order ? elements.begin % lanes : -1};
  };
  std::map<int, std::vector<Touch>> recent;
  std::vector<bool> barriers;
  for (const Task& task : tasks) {
    bool waits = false;
    task.each_touch([&](int buffer, auto... facts) {
      const Touch now = touch(facts...);
      for (const Touch& then : recent[buffer]) {
        const bool overlap =
            then.elements.begin < now.elements.end && now.elements.begin < then.elements.end;
        waits |=
            overlap && (then.writes || now.writes) && (now.owner < 0 || now.owner != then.owner);
      }
    });
    if (waits) recent.clear();
    task.each_touch([&](int buffer, auto... facts) { recent[buffer].push_back(touch(facts...)); });
    barriers.push_back(waits);
  }
  return barriers;
}

// What some tasks do with a buffer.
struct Usage {
  Range elements{INT64_MAX, 0};
  std::vector<Range> written;  // apart from each other
  bool reads_earlier = false;  // values from before the first task
  int touches = 0;

  void add(Range some, bool writes) {
    ++touches;
    elements = {lesser(elements.begin, some.begin), greater(elements.end, some.end)};
    const auto holds = [&](Range own) { return own.begin <= some.begin && some.end <= own.end; };
    if (std::any_of(written.begin(), written.end(), holds)) return;
    reads_earlier |= !writes;
    if (!writes) return;
    const auto absorb = [&](Range own) {
      if (own.end < some.begin || some.end < own.begin) return false;
      some = {lesser(own.begin, some.begin), greater(own.end, some.end)};
      return true;
    };
    written.erase(std::remove_if(written.begin(), written.end(), absorb), written.end());
    written.push_back(some);
  }
};

inline std::map<int, Usage> find_usage(const Tasks& tasks) {
  std::map<int, Usage> usage;
  for (const Task& task : tasks) {
    task.each_touch([&](int buffer, Range elements, bool writes, bool) {
      usage[buffer].add(elements, writes);
    });
  }
  return usage;
}

}  // namespace torch_ext::cuda::interpreter
