#include "program/plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

namespace torch_ext::program {
namespace {

using Marks = std::vector<bool>;

// Marks all that the marked nodes need, without going behind those in `given`.
void mark_operands(const Graph& graph, Marks& marked, const Marks& given) {
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    if (!marked[n] || given[n]) continue;
    for (const Use& use : graph.nodes[n].operands) marked[use.node] = true;
  }
}

Marks needed_by_sinks(const Graph& graph, bool backward, const Marks& given) {
  Marks needed;
  for (const Node& node : graph.nodes) {
    needed.push_back(is_sink(node.op) && is_gradient_sink(node.op) == backward);
  }
  mark_operands(graph, needed, given);
  return needed;
}

class Planner {
 public:
  Planner(const Graph& graph, PlanOptions options)
      : graph_(graph),
        nodes_(graph.nodes),
        options_(options),
        backward_(options.pass == Pass::kBackward),
        facts_(nodes_.size()) {}

  Plan plan() {
    find_work();
    choose_phases();
    choose_segments();
    place_values();
    const std::vector<int> order = running_order();
    choose_areas(order);
    for (int n : order) emit(n);
    share_block_buffers();
    return std::move(plan_);
  }

 private:
  struct Facts {
    bool needed = false, computed = false;
    bool late = false;  // it depends on the carried state
    int record_slot = -1;
    std::vector<int> users;
    Phase phase = kOnce;
    int segment = 0;  // odd ones are heavy
    int home;         // the node in whose buffer it lies
    int64_t offset = 0;
    int buffer = -1;
  };

  bool reads_carry(int n) const { return nodes_[n].op == (backward_ ? Op::kDNext : Op::kState); }
  bool writes_carry(int n) const { return nodes_[n].op == (backward_ ? Op::kDState : Op::kNext); }
  bool in_rows(int n) const { return nodes_[n].scope == Scope::kRow || is_total(nodes_[n].op); }
  int size() const { return nodes_.size(); }

  void find_work() {
    Marks given(size());
    std::vector<int> recorded;
    if (options_.pass != Pass::kInference) recorded = recorded_nodes(graph_, options_.keeps_sums);
    for (size_t slot = 0; slot < recorded.size(); ++slot) {
      facts_[recorded[slot]].record_slot = slot;
      given[recorded[slot]] = backward_;
    }
    Marks needed = needed_by_sinks(graph_, backward_, given);
    for (int n : recorded) needed[n] = true;
    for (int n = 0; n < size(); ++n) {
      Facts& own = facts_[n];
      const Op op = nodes_[n].op;
      own.home = n;
      own.needed = needed[n];
      own.computed =
          needed[n] && !given[n] && op != Op::kStatic && op != Op::kNumbers && op != Op::kConstant;
      if (!own.computed) continue;
      own.late = reads_carry(n) || writes_carry(n);
      for (const Use& use : nodes_[n].operands) {
        facts_[use.node].users.push_back(n);
        own.late |= facts_[use.node].late;
      }
    }
  }

  void choose_phases() {
    Marks feeds_carry(size()), stops(size());
    for (int n = 0; n < size(); ++n) {
      feeds_carry[n] = facts_[n].computed && writes_carry(n);
      stops[n] = !facts_[n].computed;
    }
    mark_operands(graph_, feeds_carry, stops);
    for (int n = 0; n < size(); ++n) {
      Facts& own = facts_[n];
      if (!in_rows(n)) own.phase = nodes_[n].scope == Scope::kUniform ? kOnce : kFinally;
      if (!own.late || !in_rows(n)) continue;
      const bool stays = feeds_carry[n] || reads_carry(n);
      own.phase = !stays && (is_heavy(nodes_[n].op) || options_.hoists) ? kAfter : kLoop;
      for (const Use& use : nodes_[n].operands) {
        own.phase = std::max(own.phase, facts_[use.node].phase);
      }
    }
    // The rest waits for its first user, so that it is still in the nearest cache then.
    for (int n = size(); n-- > 0;) {
      Facts& own = facts_[n];
      if (!own.computed || own.late || !in_rows(n)) continue;
      const Op op = nodes_[n].op;
      own.phase = is_heavy(op) || is_sink(op) || is_total(op) ? kBefore : kAfter;
      for (int user : own.users) own.phase = std::min(own.phase, facts_[user].phase);
      if (options_.hoists && own.phase == kLoop) own.phase = kBefore;
    }
    // The carry can be read where it lies, unless its value must outlast the step's write.
    for (int n = 0; n < size(); ++n) {
      Facts& own = facts_[n];
      if (!own.computed || !reads_carry(n) || own.record_slot >= 0) continue;
      own.computed = std::any_of(own.users.begin(), own.users.end(), [&](int user) {
        return facts_[user].phase != kLoop || writes_carry(user);
      });
    }
  }

  void choose_segments() {
    int last_of_loop = 0;
    for (int n = 0; n < size(); ++n) {
      Facts& own = facts_[n];
      if (!own.computed || !in_rows(n)) continue;
      for (const Use& use : nodes_[n].operands) {
        const Facts& source = facts_[use.node];
        if (source.phase == own.phase) own.segment = std::max(own.segment, source.segment);
      }
      own.segment += own.segment % 2 != is_heavy(nodes_[n].op);
      if (own.phase == kLoop) last_of_loop = std::max(last_of_loop, own.segment + own.segment % 2);
    }
    for (int n = size(); n-- > 0;) {
      Facts& own = facts_[n];
      if (!own.computed || !in_rows(n)) continue;
      if (writes_carry(n)) own.segment = last_of_loop;
      if (own.late || own.segment % 2) continue;
      int wanted = INT32_MAX;
      for (int user : own.users) {
        if (facts_[user].phase == own.phase) wanted = std::min(wanted, facts_[user].segment & ~1);
      }
      if (wanted != INT32_MAX) own.segment = wanted;
    }
  }

  // Lets a node write straight to where its user would copy it.
  void place_values() {
    for (int n = size(); n-- > 0;) {
      const Node& node = nodes_[n];
      if (!facts_[n].computed) continue;
      const auto place = [&](int part, int64_t offset) {
        Facts& own = facts_[part];
        if (!own.computed || own.home != part || own.record_slot >= 0) return;
        if (nodes_[part].scope != node.scope) return;
        own.home = facts_[n].home;
        own.offset = facts_[n].offset + offset;
      };
      if (node.op == Op::kConcat) {
        int64_t offset = 0;
        for (const Use& use : node.operands) {
          place(use.node, offset);
          offset += nodes_[use.node].width;
        }
      } else if (node.op == Op::kDStatic && nodes_[node.operands[0].node].width == node.width) {
        place(node.operands[0].node, 0);
      } else if (node.op == Op::kProduct) {
        // This overwrites the addend, so nothing else may want it.
        const Use& addend = node.operands[2];
        const Node& source = nodes_[addend.node];
        const bool whole = source.width == node.width && addend.strides[2] == 1 &&
                           (node.loops.outer == 1 || addend.strides[0] == node.loops.inner);
        if (whole && facts_[addend.node].users.size() == 1 && source.op != Op::kConcat) {
          place(addend.node, 0);
        }
      }
    }
  }

  // What does not depend on the state comes just before its first user.
  std::vector<int> running_order() const {
    std::vector<int> order, stack;
    Marks done(size());
    for (int root = 0; root < size(); ++root) {
      const Op op = nodes_[root].op;
      if (facts_[root].late || is_sink(op) || is_total(op)) stack.push_back(root);
      while (!stack.empty()) {
        const int n = stack.back();
        const size_t before = stack.size();
        if (!done[n] && facts_[n].computed) {
          for (const Use& use : nodes_[n].operands) {
            if (!done[use.node]) stack.push_back(use.node);
          }
          if (stack.size() > before) continue;
          order.push_back(n);
        }
        done[n] = true;
        stack.pop_back();
      }
    }
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
      return std::tuple(facts_[a].phase, facts_[a].segment, writes_carry(a)) <
             std::tuple(facts_[b].phase, facts_[b].segment, writes_carry(b));
    });
    return order;
  }

  int add_buffer(Area area, int64_t slot, int64_t width) {
    plan_.buffers.push_back({area, slot, width});
    return plan_.buffers.size() - 1;
  }

  int shared_buffer(Area area, const Node& node) {
    const auto [entry, is_new] = shared_.try_emplace({area, node.slot});
    if (is_new) entry->second = add_buffer(area, node.slot, node.width);
    return entry->second;
  }

  void choose_areas(const std::vector<int>& order) {
    std::vector<int> first_touch(size(), -1);
    std::vector<Area> areas(size(), Area::kBlock);
    for (int n : order) {
      const auto touch = [&](int value) {
        const int home = facts_[value].home;
        if (first_touch[home] < 0) first_touch[home] = n;
        const Facts &first = facts_[first_touch[home]], &now = facts_[n];
        if (first.phase != now.phase) {
          areas[home] = Area::kSpan;
        } else if (first.segment != now.segment || now.segment % 2) {
          areas[home] = now.phase == kLoop ? Area::kStep : Area::kSpan;
        }
      };
      touch(n);
      for (const Use& use : nodes_[n].operands) touch(use.node);
    }
    for (int n = size(); n-- > 0;) {
      const Node& node = nodes_[n];
      Facts& own = facts_[n];
      if (!own.needed) continue;
      if (own.home != n) {
        own.buffer = facts_[own.home].buffer;
      } else if (own.record_slot >= 0) {
        own.buffer = add_buffer(Area::kRecord, own.record_slot, node.width);
      } else if (writes_carry(n) || (reads_carry(n) && !own.computed)) {
        own.buffer = shared_buffer(Area::kCarry, node);
      } else if (const auto outside = kOutsideAreas.find(node.op); outside != kOutsideAreas.end()) {
        own.buffer = shared_buffer(outside->second, node);
      } else if (!is_sink(node.op)) {
        own.buffer =
            add_buffer(node.scope == Scope::kRow ? areas[n] : Area::kUniform, 0, node.width);
      }
    }
  }

  Access access(const Use& use) const {
    const Facts& source = facts_[use.node];
    const int64_t* strides = use.strides;
    return {source.buffer, source.offset + use.offset, {strides[0], strides[1], strides[2]}};
  }

  void emit(int n) {
    const Node& node = nodes_[n];
    Instruction instruction{node.op, n, node.slot, node.loops, access({n, 0, {0, 0, 1}})};
    if (node.op == Op::kConcat) {
      instruction.op = Op::kCopy;
      for (const Use& use : node.operands) {
        instruction.operands[0] = access({use.node, 0, {0, 0, 1}});
        instruction.loops.inner = nodes_[use.node].width;
        append(instruction);
        instruction.result.offset += instruction.loops.inner;
      }
      return;
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      instruction.operands[i] = access(node.operands[i]);
    }
    if (reads_carry(n)) {
      instruction.op = Op::kCopy;
      instruction.operands[0] = {shared_buffer(Area::kCarry, node), 0, {0, 0, 1}};
    } else if (writes_carry(n) || node.op == Op::kDStatic) {
      instruction.op = Op::kCopy;
    } else if (node.op == Op::kDConstant) {
      instruction.op = Op::kAdd;
      instruction.operands[1] = instruction.result;
    } else if (is_total(node.op)) {
      const int sums = add_buffer(Area::kSums, plan_.reductions.size(), node.width);
      plan_.reductions.push_back({sums, instruction.result, is_heavy(node.op)});
      instruction.result = {sums, 0, {0, 0, 1}};
    } else if (node.op == Op::kProduct && is_zero(node.operands[2].node)) {
      instruction.operands[2] = {};
    }
    append(instruction);
  }

  bool is_zero(int n) const {
    const Node& node = nodes_[n];
    return node.op == Op::kNumbers && node.width == 1 && graph_.numbers[node.slot] == 0;
  }

  void append(const Instruction& instruction) {
    const Access &from = instruction.operands[0], &to = instruction.result;
    if (instruction.op == Op::kCopy && from.buffer == to.buffer && from.offset == to.offset) return;
    const Facts& own = facts_[instruction.node];
    std::vector<Segment>& segments = plan_.segments[own.phase];
    const int index = plan_.code.size();
    const bool heavy = is_heavy(instruction.op);
    if (segments.empty() || heavy || segments.back().heavy) segments.push_back({index, 0, heavy});
    segments.back().end = index + 1;
    for (const Access& each : {to, from, instruction.operands[1], instruction.operands[2]}) {
      const Area area = each.buffer < 0 ? Area::kUniform : plan_.buffers[each.buffer].area;
      segments.back().by_sequence |= Area::kConstant <= area && area <= Area::kStep;
    }
    plan_.code.push_back(instruction);
  }

  // A value takes over the buffer of one that is no longer needed, and leaves its own empty.
  void share_block_buffers() {
    const auto each_block_access = [&](Instruction& instruction, const auto& body) {
      Access* operands = instruction.operands;
      for (Access* each : {&instruction.result, operands, operands + 1, operands + 2}) {
        if (each->buffer >= 0 && plan_.buffers[each->buffer].area == Area::kBlock) body(*each);
      }
    };
    std::vector<int> touches(plan_.buffers.size()), taken(plan_.buffers.size(), -1);
    for (Instruction& instruction : plan_.code) {
      each_block_access(instruction, [&](Access& each) { ++touches[each.buffer]; });
    }
    std::map<int64_t, std::vector<int>> unused;
    for (Instruction& instruction : plan_.code) {
      std::vector<int> ending;
      each_block_access(instruction, [&](Access& each) {
        const int own = each.buffer;
        if (taken[own] < 0) {
          std::vector<int>& fitting = unused[plan_.buffers[own].width];
          taken[own] = fitting.empty() ? own : fitting.back();
          if (!fitting.empty()) fitting.pop_back();
          if (taken[own] != own) plan_.buffers[own].width = 0;
        }
        each.buffer = taken[own];
        if (--touches[own] == 0) ending.push_back(each.buffer);
      });
      for (int buffer : ending) unused[plan_.buffers[buffer].width].push_back(buffer);
    }
  }

  static inline const std::map<Op, Area> kOutsideAreas = {
      {Op::kStatic, Area::kStatic},          {Op::kNumbers, Area::kNumbers},
      {Op::kConstant, Area::kConstant},      {Op::kDConstant, Area::kConstantGradient},
      {Op::kDStatic, Area::kStaticGradient},
  };

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  const PlanOptions options_;
  const bool backward_;
  std::vector<Facts> facts_;
  std::map<std::pair<Area, int64_t>, int> shared_;
  Plan plan_;
};

}  // namespace

int64_t Plan::width_of(Area area) const {
  int64_t width = 0;
  for (const Buffer& buffer : buffers) width += buffer.area == area ? buffer.width : 0;
  return width;
}

std::vector<int> recorded_nodes(const Graph& graph, bool keeps_sums) {
  const size_t count = graph.nodes.size();
  const Marks in_forward = needed_by_sinks(graph, false, Marks(count));
  Marks saved(count);
  for (size_t n = 0; n < count; ++n) {
    const Node& node = graph.nodes[n];
    const bool is_sum =
        node.scope == Scope::kRow && (node.op == Op::kProduct || node.op == Op::kDot);
    saved[n] = node.op == Op::kState || (keeps_sums && is_sum && in_forward[n]);
  }
  const Marks in_backward = needed_by_sinks(graph, true, saved);
  std::vector<int> recorded;
  for (size_t n = 0; n < count; ++n) {
    if (saved[n] && in_backward[n]) recorded.push_back(n);
  }
  return recorded;
}

Plan make_plan(const Graph& graph, PlanOptions options) { return Planner(graph, options).plan(); }

}  // namespace torch_ext::program
