// Decides when each node of a step program runs and where its value lives. A backend then needs no
// checks of its own, since every access here follows from one that `parse` has checked.
#pragma once

#include "program/graph.h"

namespace torch_ext::program {

// A *row* is one step of one sequence, and a *span* is the rows of some consecutive steps. For each
// span, kBefore runs on all its rows, kLoop on one step after another, and kAfter on all rows.
enum Phase { kOnce, kBefore, kLoop, kAfter, kFinally, kPhases };

enum class Area {
  // One value for all rows.
  kStatic,          // the call's tensor
  kNumbers,         // from `slot` on in Graph::numbers
  kUniform,         // computed in kOnce or kFinally
  kStaticGradient,  // the call's result
  kSums,            // the partial sums of the Reduction in `slot`, which start at zero
  // A row for each sequence.
  kConstant,
  kConstantGradient,
  kCarry,  // the state, or in backward its gradient
  kStep,   // lives within one step
  // A row for each row.
  kSpan,
  kRecord,  // saved for backward
  kBlock,   // lives within one segment, so a few rows at a time will do
};

struct Buffer {
  Area area;
  int64_t slot, width;
};

struct Access {
  int buffer = -1;
  int64_t offset = 0;
  int64_t strides[3] = {};
};

// A product without a third operand starts from zero, and one whose third operand is its result
// adds in place. Sources and sinks have no operand or no result: they use the call's tensors.
struct Instruction {
  Op op;
  int node;
  int64_t slot;
  Loops loops;
  Access result, operands[3];
};

// Products and their gradients run over many rows at once, each as a segment of its own.
TE_INLINE constexpr bool is_heavy(Op op) {
  return op == Op::kProduct || op == Op::kDotTotal || op == Op::kPutTotal;
}

struct Segment {
  int begin, end;
  bool heavy;
  bool by_sequence;  // whether it touches an area with a row for each sequence
};

// After the last step, `sums` of all who worked are added up into `result`.
struct Reduction {
  int sums;
  Access result;
  bool heavy;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Instruction> code;
  std::vector<Segment> segments[kPhases];
  std::vector<Reduction> reductions;

  int64_t width_of(Area area) const;
};

enum class Pass { kInference, kForward, kBackward };

struct PlanOptions {
  Pass pass;
  bool keeps_sums;  // whether the record has the sums of products, or backward forms them again
  bool hoists;      // whether all that can leave the loop does, or only products
};

// The nodes whose values forward saves for backward, in the order of their slots.
std::vector<int> recorded_nodes(const Graph& graph, bool keeps_sums);

Plan make_plan(const Graph& graph, PlanOptions options);

}  // namespace torch_ext::program
