#include "program/program.h"

#include <list>

namespace torch_ext::program {
namespace {

bool jumps(Op op) {
  return (Op::kSign <= op && op <= Op::kTrunc) || (Op::kToFloat32 <= op && op <= Op::kToFloat16) ||
         (Op::kLess <= op && op <= Op::kNotEqual) || op == Op::kFmod || op == Op::kAtan2;
}

// Whether the way from some product to a result of forward leads through a jump.
bool has_jumps(const Graph& graph) {
  enum Way { kNone, kFromProduct, kThroughJump };
  std::vector<Way> ways;
  for (const Node& node : graph.nodes) {
    Way way = node.op == Op::kProduct ? kFromProduct : kNone;
    for (const Use& use : node.operands) way = std::max(way, ways[use.node]);
    if (way == kThroughJump && (node.op == Op::kOutput || node.op == Op::kNext)) return true;
    ways.push_back(way != kNone && jumps(node.op) ? kThroughJump : way);
  }
  return false;
}

RecordSize record_size(const Graph& graph) {
  const auto width = [&](const std::vector<int>& nodes) {
    int64_t sum = 0;
    for (int n : nodes) sum += graph.nodes[n].width;
    return sum;
  };
  const std::vector<int> few = recorded_nodes(graph, false), all = recorded_nodes(graph, true);
  const int64_t matrices = greater(few.size(), all.size());
  return {RecordSize::kAlignment * (1 + matrices), width(few), greater(0, width(all) - width(few)),
          has_jumps(graph)};
}

}  // namespace

Program::Program(const std::string& text) : graph(parse(text)), record(record_size(graph)) {}

std::shared_ptr<const Program> Program::of(const std::string& text) {
  constexpr size_t kKeptPrograms = 64;
  static std::mutex mutex;
  static std::list<std::pair<std::string, std::shared_ptr<const Program>>> kept;
  const std::lock_guard<std::mutex> lock(mutex);
  auto found = kept.begin();
  while (found != kept.end() && found->first != text) ++found;
  if (found != kept.end()) {
    kept.splice(kept.begin(), kept, found);
  } else {
    kept.emplace_front(text, std::make_shared<const Program>(text));
    if (kept.size() > kKeptPrograms) kept.pop_back();
  }
  return kept.front().second;
}

const Plan& Program::plan(PlanOptions options) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::optional<Plan>& plan = plans_[int(options.pass)][options.keeps_sums][options.hoists];
  if (!plan) plan = make_plan(graph, options);
  return *plan;
}

std::vector<int64_t> record_offsets(const Plan& plan, int64_t rows) {
  std::vector<int64_t> offsets(plan.buffers.size());
  int64_t next = RecordSize::kAlignment;
  // Forward and backward list them in the same order.
  for (size_t index = 0; index < offsets.size(); ++index) {
    if (plan.buffers[index].area != Area::kRecord) continue;
    offsets[index] = next;
    next += round_up(plan.buffers[index].width * rows, RecordSize::kAlignment);
  }
  return offsets;
}

}  // namespace torch_ext::program
