// program/arithmetic.h's maps, chosen at run time.
#pragma once

#include "cuda/program/code.h"
#include "program/arithmetic.h"

namespace torch_ext::cuda::interpreter {

TE_INLINE constexpr int arity_of(Op op) { return op < Op::kAdd ? 1 : op < Op::kWhere ? 2 : 3; }

// The others are long, and are compiled once.
TE_INLINE constexpr bool is_inlined(Op op) {
  if (op >= Op::kAdd) return op != Op::kPow && op != Op::kFmod && op != Op::kAtan2;
  return op <= Op::kExp || op == Op::kSqrt || op == Op::kTanh || op == Op::kSigmoid ||
         op == Op::kRelu;
}

TE_INLINE constexpr bool is_cheap(Op op) {
  return op == Op::kCopy || (Op::kAdd <= op && op <= Op::kMul) ||
         (Op::kSigmoidSlope <= op && op <= Op::kMulAdd);
}

// The compiler would fuse a * b + c in some places and not in others.
template <Op kOp, class T>
TE_DEVICE T inlined_map(T a, T b, T c) {
  return kOp == Op::kMulAdd ? std::fma(a, b, c) : program::map<kOp, T>(a, b, c);
}

// Computes them all, and selects one.
template <class T>
TE_DEVICE T cheap_map(Op op, T a, T b, T c) {
  T result = a;
#define TE_SELECT(name, text, arity)              \
  if constexpr (is_cheap(Op::name)) {             \
    const T own = inlined_map<Op::name>(a, b, c); \
    result = op == Op::name ? own : result;       \
  }
  TE_MAPS(TE_SELECT)
#undef TE_SELECT
  return result;
}

template <class T>
TE_RARE T long_map(Op op, T a, T b) {
#define TE_CASE(name, text, arity)                                                  \
  case Op::name:                                                                    \
    if constexpr (!is_inlined(Op::name)) return program::map<Op::name, T>(a, b, b); \
    break;
  switch (op) {
    TE_MAPS(TE_CASE)
    default:
      break;
  }
#undef TE_CASE
  return a;
}

// x[0] becomes the results.
template <class T, int kCount>
TE_DEVICE void apply_map(Op op, T (&x)[3][kCount]) {
#define TE_CASE(name, text, arity)                                                                 \
  case Op::name:                                                                                   \
    if constexpr (is_inlined(Op::name)) {                                                          \
      unroll<kCount>([&](auto k) { x[0][k] = inlined_map<Op::name>(x[0][k], x[1][k], x[2][k]); }); \
      return;                                                                                      \
    }                                                                                              \
    break;
  switch (op) {
    TE_MAPS(TE_CASE)
    default:
      break;
  }
#undef TE_CASE
  unroll<kCount>([&](auto k) { x[0][k] = long_map(op, x[0][k], x[1][k]); });
}

}  // namespace torch_ext::cuda::interpreter
