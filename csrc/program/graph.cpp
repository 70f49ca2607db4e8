#include "program/graph.h"

#include <charconv>
#include <cstring>
#include <string_view>

namespace torch_ext::program {
namespace {

#define TE_VALID(condition, ...) TE_CHECK(condition, "the step program is damaged: ", __VA_ARGS__)

struct OpName {
  std::string_view name;
  int arity;
};

#define TE_OP_NAME(op, name, arity) {name, arity},
constexpr OpName kOpNames[] = {TE_OPS(TE_OP_NAME)};
#undef TE_OP_NAME

class Words {
 public:
  explicit Words(std::string_view text) : rest_(text) {}

  std::string_view word() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \n")));
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" \n"));
    rest_.remove_prefix(word.size());
    return word;
  }

  int64_t integer(const char* what, int64_t least, int64_t most) {
    const int64_t value = read<int64_t>(what, 10);
    TE_VALID(least <= value && value <= most, what, " must lie in [", least, ", ", most, "], got ",
             value);
    return value;
  }

  // As the bits of a double, which no locale changes.
  double number() {
    const std::uint64_t bits = read<std::uint64_t>("a number", 16);
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  Op op() {
    const std::string_view name = word();
    for (const OpName& known : kOpNames) {
      if (known.name == name) return Op(&known - kOpNames);
    }
    fail("the step program is damaged: it has an unknown operation");
  }

 private:
  template <class Integer>
  Integer read(const char* what, int base) {
    const std::string_view text = word();
    Integer value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    TE_VALID(error == std::errc() && end == text.data() + text.size(), what, " is missing");
    return value;
  }

  std::string_view rest_;
};

int64_t width_of(const Node& node) {
  const auto [outer, depth, inner] = node.loops;
  const Op op = node.op;
  const bool drops_depth = op == Op::kDot || op == Op::kProduct || op == Op::kMax ||
                           op == Op::kTake || op == Op::kDotTotal;
  const bool drops_outer = op == Op::kPut || op == Op::kPutTotal;
  const int64_t lines = (drops_outer ? 1 : outer) * (drops_depth ? 1 : depth);
  TE_CHECK(lines <= kMaxNodeWidth / inner, "a value in a step may have at most ", kMaxNodeWidth,
           " elements for each sequence, got ", lines, " x ", inner);
  return lines * inner;
}

void check_bounds(const Graph& graph, const Node& node) {
  int64_t joined = 0;
  for (const Use& use : node.operands) {
    const Node& source = graph.nodes[use.node];
    TE_VALID(!is_sink(source.op), "a result is used as an operand");
    joined += source.width;
    const int64_t last = use.offset + (node.loops.outer - 1) * use.strides[0] +
                         (node.loops.depth - 1) * use.strides[1] +
                         (node.loops.inner - 1) * use.strides[2];
    TE_VALID(last < source.width, "an operand reads element ", last, " of ", source.width);
  }
  TE_VALID(node.op != Op::kConcat || joined == node.width, "a concat's parts do not add up");
}

// The kernels count on these shapes.
void check_form(const Graph& graph, const Node& node) {
  const auto strides = [&](int operand, int64_t outer, int64_t depth, int64_t inner) {
    const int64_t wanted[] = {outer, depth, inner};
    for (int loop = 0; loop < 3; ++loop) {
      if (wanted[loop] >= 0 && node.operands[operand].strides[loop] != wanted[loop]) return false;
    }
    return true;
  };
  const auto scope = [&](int operand) { return graph.nodes[node.operands[operand].node].scope; };
  constexpr int64_t kAny = -1;
  const bool flat = node.loops.outer == 1 && node.loops.depth == 1;
  bool fits = true;
  if (is_source(node.op) || node.op == Op::kConcat) {
    fits = flat;
  } else if (is_sink(node.op) || node.op == Op::kTotal) {
    fits = flat && strides(0, 0, 0, 1);
  } else if (node.op == Op::kProduct) {
    fits = strides(0, kAny, 1, 0) && strides(1, 0, kAny, kAny) && strides(2, kAny, 0, kAny) &&
           scope(0) == Scope::kRow && scope(1) == Scope::kUniform;
  } else if (node.op == Op::kDotTotal) {
    fits = strides(0, 1, kAny, 0) && strides(1, 0, kAny, 1);
  } else if (node.op == Op::kTake) {
    fits = strides(1, kAny, 0, 0);
  } else if (node.op == Op::kPut || node.op == Op::kPutTotal) {
    fits = strides(0, kAny, 0, kAny) && strides(1, kAny, 0, 0);
  }
  TE_VALID(fits, "a ", kOpNames[int(node.op)].name, " has loops or operands that it cannot take");
}

void find_scope(const Graph& graph, Node& node) {
  const Op op = node.op;
  bool rows = is_source(op) && op != Op::kStatic && op != Op::kNumbers, totals = false;
  node.backward = op == Op::kDOutput || op == Op::kDNext || is_total(op);
  for (const Use& use : node.operands) {
    const Node& source = graph.nodes[use.node];
    rows |= source.scope == Scope::kRow;
    totals |= source.scope == Scope::kTotal;
    node.backward |= source.backward;
  }
  const bool is_last = op == Op::kDStatic;
  const bool in_each_row = is_total(op) || (is_sink(op) && !is_last);
  TE_VALID(!((rows || in_each_row) && (totals || is_last)), "a step reads a total");
  TE_VALID(!node.backward || !is_sink(op) || is_gradient_sink(op), "an output reads a gradient");
  node.scope = totals || is_last || is_total(op) ? Scope::kTotal
               : rows || in_each_row             ? Scope::kRow
                                                 : Scope::kUniform;
}

Node read_node(Words& words, Graph& graph) {
  Node node{words.op()};
  for (int64_t* count : {&node.loops.outer, &node.loops.depth, &node.loops.inner}) {
    *count = words.integer("a loop's count", 1, kMaxNodeWidth);
  }
  node.width = width_of(node);
  node.slot = words.integer("a slot", 0, kMaxNodes);
  const int arity = kOpNames[int(node.op)].arity;
  const bool joins = node.op == Op::kConcat;
  node.operands.resize(words.integer("the count of operands", arity, joins ? kMaxNodes : arity));
  for (Use& use : node.operands) {
    use.node = words.integer("an operand", 0, int64_t(graph.nodes.size()) - 1);
    use.offset = words.integer("an offset", 0, joins ? 0 : kMaxNodeWidth);
    for (int64_t& stride : use.strides) {
      stride = words.integer("a stride", 0, joins ? 0 : kMaxNodeWidth);
    }
    words.integer("the mark of a detached operand", 0, 1);  // for the reference's gradients
  }
  if (node.op == Op::kNumbers) {
    node.slot = graph.numbers.size();
    for (int64_t i = 0; i < node.width; ++i) graph.numbers.push_back(words.number());
  }
  return node;
}

std::vector<Port>* ports_of(Graph& graph, Op op) {
  switch (op) {
    case Op::kInput:
    case Op::kDInput:
      return &graph.inputs;
    case Op::kState:
    case Op::kNext:
    case Op::kDNext:
    case Op::kDState:
      return &graph.states;
    case Op::kConstant:
    case Op::kDConstant:
      return &graph.constants;
    case Op::kStatic:
    case Op::kDStatic:
      return &graph.statics;
    case Op::kOutput:
    case Op::kDOutput:
      return &graph.outputs;
    default:
      return nullptr;
  }
}

// Every result must be written exactly once, and all that names a tensor must agree on its width.
void find_ports(Graph& graph) {
  std::vector<std::vector<bool>> seen(std::size(kOpNames));
  const auto has = [&](Op op, size_t slot) {
    return slot < seen[int(op)].size() && seen[int(op)][slot];
  };
  for (const Node& node : graph.nodes) {
    TE_VALID(node.op != Op::kRequire || node.slot < int64_t(std::size(kFailures)),
             "it has an unknown requirement");
    std::vector<Port>* ports = ports_of(graph, node.op);
    if (!ports) continue;
    TE_CHECK(node.slot < kMaxSlots, "a step may have at most ", kMaxSlots, " tensors of each kind");
    TE_VALID(!has(node.op, node.slot), "it names a tensor twice");
    seen[int(node.op)].resize(kMaxSlots);
    seen[int(node.op)][node.slot] = true;
    ports->resize(greater(ports->size(), node.slot + 1));
    Port& port = (*ports)[node.slot];
    TE_VALID(port.width == 0 || port.width == node.width, "it gives a tensor two widths");
    port.width = node.width;
    port.has_gradient |= is_gradient_sink(node.op);
  }
  for (Op op : {Op::kInput, Op::kState, Op::kNext, Op::kConstant, Op::kStatic, Op::kOutput}) {
    for (size_t slot = 0; slot < ports_of(graph, op)->size(); ++slot) {
      TE_VALID(has(op, slot), "it lacks ", kOpNames[int(op)].name, " ", slot);
    }
  }
  TE_VALID(!graph.inputs.empty(), "it has no input");
  for (size_t slot = 0; slot < graph.states.size(); ++slot) {
    TE_VALID(has(Op::kDNext, slot) == has(Op::kDState, slot), "a state's gradient is incomplete");
  }
}

}  // namespace

Graph parse(const std::string& text) {
  Words words(text);
  TE_VALID(words.word() == "steps", "it does not start as one");
  const int64_t version = words.integer("the version", 1, INT32_MAX);
  TE_CHECK(version <= kVersion, "the step program has version ", version, ", but this torch_ext ",
           "reads up to ", kVersion, ": upgrade it");
  words.integer("the mark of a custom gradient", 0, 1);
  const int64_t count = words.integer("the count of operations", 0, INT32_MAX);
  TE_CHECK(count <= kMaxNodes, "a step may have at most ", kMaxNodes,
           " operations, its gradients included, got ", count);
  Graph graph;
  for (int64_t index = 0; index < count; ++index) {
    Node node = read_node(words, graph);
    check_bounds(graph, node);
    check_form(graph, node);
    find_scope(graph, node);
    graph.nodes.push_back(std::move(node));
  }
  TE_VALID(words.word().empty(), "it goes on after its last operation");
  find_ports(graph);
  return graph;
}

#undef TE_VALID

}  // namespace torch_ext::program
