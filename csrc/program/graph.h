// A step program: what one step of a user's cell computes for one sequence, and its gradients.
//
// Every node is a flat vector. Most run three loops, o < outer, d < depth and i < inner, and read
// element offset + o * strides[0] + d * strides[1] + i * strides[2] of each operand. So views,
// slices and broadcasts cost nothing. torch_ext/program/graph.py writes the text that `parse`
// reads.
#pragma once

#include <string>
#include <vector>

#include "core/common.h"

// Exported programs hold these names, so a name keeps its meaning and its operands for good.

// Values that come from outside. `slot` says which one; for noise, which stream.
#define TE_SOURCES(X)         \
  X(kInput, "input", 0)       \
  X(kState, "state", 0)       \
  X(kConstant, "constant", 0) \
  X(kStatic, "static", 0)     \
  X(kNumbers, "numbers", 0)   \
  X(kNoise, "noise", 0)       \
  X(kDOutput, "d_output", 0)  \
  X(kDNext, "d_next", 0)

// result[o][d][i] is a function of the operands there; program/arithmetic.h has each.
#define TE_MAPS(X)                        \
  X(kCopy, "copy", 1)                     \
  X(kAbs, "abs", 1)                       \
  X(kSign, "sign", 1)                     \
  X(kFloor, "floor", 1)                   \
  X(kRound, "round", 1)                   \
  X(kTrunc, "trunc", 1)                   \
  X(kExp, "exp", 1)                       \
  X(kExpm1, "expm1", 1)                   \
  X(kLog, "log", 1)                       \
  X(kLog1p, "log1p", 1)                   \
  X(kSqrt, "sqrt", 1)                     \
  X(kSin, "sin", 1)                       \
  X(kCos, "cos", 1)                       \
  X(kTanh, "tanh", 1)                     \
  X(kSigmoid, "sigmoid", 1)               \
  X(kErf, "erf", 1)                       \
  X(kErfc, "erfc", 1)                     \
  X(kAsin, "asin", 1)                     \
  X(kAcos, "acos", 1)                     \
  X(kAsinh, "asinh", 1)                   \
  X(kAcosh, "acosh", 1)                   \
  X(kRelu, "relu", 1)                     \
  X(kToFloat32, "to_float32", 1)          \
  X(kToBFloat16, "to_bfloat16", 1)        \
  X(kToFloat16, "to_float16", 1)          \
  X(kAdd, "add", 2)                       \
  X(kSub, "sub", 2)                       \
  X(kMul, "mul", 2)                       \
  X(kDiv, "div", 2)                       \
  X(kPow, "pow", 2)                       \
  X(kFmod, "fmod", 2)                     \
  X(kAtan2, "atan2", 2)                   \
  X(kMaximum, "maximum", 2)               \
  X(kMinimum, "minimum", 2)               \
  X(kAtLeast, "clamp_min", 2)             \
  X(kAtMost, "clamp_max", 2)              \
  X(kLess, "lt", 2)                       \
  X(kLessEqual, "le", 2)                  \
  X(kEqual, "eq", 2)                      \
  X(kNotEqual, "ne", 2)                   \
  X(kSigmoidSlope, "sigmoid_backward", 2) \
  X(kTanhSlope, "tanh_backward", 2)       \
  X(kWhere, "where", 3)                   \
  X(kMulAdd, "mul_add", 3)

// dot:      result[o][i] = the sum over d of a * b.
// product:  the same plus a third operand, where b is a matrix that all sequences share.
// max:      result[o][i] = the greatest a over d.
// cumsum:   result[o][d][i] = the sum of a up to d.
// take:     result[o][i] = a at d = b[o].
// put:      result[d][i] = the sum of a over each o where b[o] = d.
// concat:   its operands, whole, one after another.
// A total is a copy, a dot or a put, summed over every step of every sequence.
#define TE_COMBINATIONS(X)     \
  X(kDot, "dot", 2)            \
  X(kProduct, "product", 3)    \
  X(kMax, "max", 1)            \
  X(kCumsum, "cumsum", 1)      \
  X(kTake, "take", 2)          \
  X(kPut, "put", 2)            \
  X(kConcat, "concat", 0)      \
  X(kTotal, "total", 1)        \
  X(kDotTotal, "dot_total", 2) \
  X(kPutTotal, "put_total", 2)

// Each takes `inner` adjacent values. A requirement fails the call if one of them is zero.
#define TE_SINKS(X)              \
  X(kOutput, "output", 1)        \
  X(kNext, "next", 1)            \
  X(kRequire, "require", 1)      \
  X(kDInput, "d_input", 1)       \
  X(kDState, "d_state", 1)       \
  X(kDConstant, "d_constant", 1) \
  X(kDStatic, "d_static", 1)

#define TE_OPS(X) TE_SOURCES(X) TE_MAPS(X) TE_COMBINATIONS(X) TE_SINKS(X)

namespace torch_ext::program {

constexpr int kVersion = 1;
constexpr int64_t kMaxNodes = 20000, kMaxNodeWidth = 1 << 28, kMaxSlots = 4096;

#define TE_ENUMERATOR(op, name, arity) op,
enum class Op : int { TE_OPS(TE_ENUMERATOR) };
#undef TE_ENUMERATOR

TE_INLINE constexpr bool is_source(Op op) { return op < Op::kCopy; }
TE_INLINE constexpr bool is_map(Op op) { return Op::kCopy <= op && op < Op::kDot; }
TE_INLINE constexpr bool is_total(Op op) { return Op::kTotal <= op && op < Op::kOutput; }
TE_INLINE constexpr bool is_sink(Op op) { return op >= Op::kOutput; }
TE_INLINE constexpr bool is_gradient_sink(Op op) { return op >= Op::kDInput; }

// What a failed requirement means, by its slot.
constexpr const char* kFailures[] = {
    "an index in the cell's step is out of range",
    "an integer in the cell's step overflows its dtype or is too large for the step's arithmetic, "
    "which holds integers below 2**24 (2**53 in float64)",
    "the cell's step samples with probabilities that are negative, all zero or not finite",
    "the cell's step scatters two values to one place",
};

// A uniform value is the same for every sequence and step. A total is known after the last step.
enum class Scope { kUniform, kRow, kTotal };

struct Loops {
  int64_t outer = 1, depth = 1, inner = 1;
};

struct Use {
  int node;
  int64_t offset;
  int64_t strides[3];
};

struct Node {
  Op op;
  Loops loops;
  int64_t slot;  // for numbers, the place of the first in Graph::numbers
  std::vector<Use> operands;
  int64_t width;
  Scope scope;
  bool backward;  // whether it depends on a gradient
};

// One of the tensors that a call passes or returns.
struct Port {
  int64_t width = 0;
  bool has_gradient = false;
};

struct Graph {
  std::vector<Node> nodes;  // an operand always comes before its user
  std::vector<double> numbers;
  std::vector<Port> inputs, states, constants, statics, outputs;
};

// Refuses any text under which an access could leave its vector.
Graph parse(const std::string& text);

}  // namespace torch_ext::program
