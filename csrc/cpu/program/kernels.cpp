#include "cpu/program/kernels.h"

#include "cpu/program/elementary.h"

namespace torch_ext::cpu {
namespace {

using program::Op;

constexpr int kResult = 3;

template <class T>
TE_RARE Vec<T> load_strided(const T* from, int64_t stride, int count) {
  Vec<T> x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane * stride];
  return x;
}

template <class T, bool kWhole>
TE_INLINE Vec<T> fetch(At<T, kWhole> at, const T* from, int64_t stride) {
  if (stride == 1) return at.load(from);
  if (TE_UNLIKELY(stride != 0)) return load_strided(from + at.index * stride, stride, at.count);
  return splat<Vec<T>>(*from);
}

// Bit i of kSpread says that operand i stands still along the inner loop, and is clear if it moves
// by one. kAnyStrides decides for each vector.
constexpr int kAnyStrides = -1;

template <class T, Op kOp, int kArity, int kSpread>
void run_map(const Bound<T>& bound, const Block& block) {
  const int64_t count = bound.counts[0] * (bound.loop_count == 1 ? block.count : 1);
  const int64_t lines = bound.loop_count == 1 ? 1 : bound.counts[1] * block.count;
  T* result = bound.result.of(block);
  const T* from[kArity];
  int64_t steps[kArity], line_steps[kArity];
  TE_UNROLL for (int k = 0; k < kArity; ++k) {
    from[k] = bound.operands[k].of(block);
    steps[k] = kSpread == kAnyStrides ? bound.strides[0][k] : !(kSpread >> k & 1);
    line_steps[k] = bound.strides[1][k];
  }
  const int64_t result_step = bound.strides[1][kResult];
  for (int64_t line = 0; line < lines; ++line, result += result_step) {
    each_vector<T>({0, count}, [&](auto at) TE_LAMBDA {
      Vec<T> x[3] = {};
      TE_UNROLL for (int k = 0; k < kArity; ++k) x[k] = fetch(at, from[k], steps[k]);
      at.store(result, program::map<kOp, T>(x[0], x[1], x[2]));
    });
    TE_UNROLL for (int k = 0; k < kArity; ++k) from[k] += line_steps[k];
  }
}

template <class T>
void run_map_of_many_loops(const Bound<T>& bound, const Block& block) {
  const bool has_four = bound.loop_count == 4;
  const int64_t outer = has_four ? bound.counts[3] * block.count : 1;
  const int64_t middle = bound.counts[2] * (has_four ? 1 : block.count);
  Bound<T> part = bound;
  for (int64_t o = 0; o < outer; ++o) {
    for (int64_t m = 0; m < middle; ++m) {
      for (int k = 0; k <= kResult; ++k) {
        const Rows<T>& whole = k == kResult ? bound.result : bound.operands[k];
        (k == kResult ? part.result : part.operands[k]).data =
            whole.of(block) + o * bound.strides[3][k] + m * bound.strides[2][k];
      }
      bound.run_two_loops(part, {{}, 1});
    }
  }
}

constexpr bool is_cheap(Op op) {
  return op == Op::kCopy || op == Op::kAdd || op == Op::kSub || op == Op::kMul ||
         op == Op::kMulAdd || op == Op::kSigmoidSlope || op == Op::kTanhSlope;
}

// Only the maps whose time goes to their loads are compiled for each pattern of strides.
template <class T, Op kOp, int kArity>
typename Bound<T>::Kernel map_kernel(const Bound<T>& bound) {
  typename Bound<T>::Kernel kernel = run_map<T, kOp, kArity, kAnyStrides>;
  if constexpr (sizeof(T) == 4 && is_cheap(kOp)) {
    int spread = 0;
    for (int k = 0; k < kArity; ++k) {
      if (bound.strides[0][k] > 1) return kernel;
      spread |= (bound.strides[0][k] == 0) << k;
    }
    unroll<(1 << kArity) - 1>([&](auto pattern) {
      if (pattern == spread) kernel = run_map<T, kOp, kArity, pattern>;
    });
  }
  return kernel;
}

template <class T>
void merge_loops(Bound<T>& bound) {
  const auto [outer, depth, inner] = bound.instruction->loops;
  const int64_t counts[] = {inner, depth, outer, 1};
  int64_t strides[4][4] = {{0, 0, 0, 1}, {0, 0, 0, inner}, {0, 0, 0, depth * inner}};
  strides[3][kResult] = bound.result.stride;
  for (int k = 0; k < 3; ++k) {
    for (int loop = 0; loop < 3; ++loop) {
      strides[loop][k] = bound.instruction->operands[k].strides[2 - loop];
    }
    strides[3][k] = bound.operands[k].stride;
  }
  std::memset(bound.strides, 0, sizeof bound.strides);
  int top = -1;
  for (int loop = 0; loop < 4; ++loop) {
    if (counts[loop] == 1 && 0 < loop && loop < 3) continue;
    bool follows = top >= 0;
    for (int k = 0; follows && k <= kResult; ++k) {
      follows = strides[loop][k] == bound.counts[top] * bound.strides[top][k];
    }
    if (follows) {
      bound.counts[top] *= counts[loop];
      continue;
    }
    const bool replaces = top == 0 && bound.counts[0] == 1 && strides[loop][kResult] == 1;
    bound.counts[top += !replaces] = counts[loop];
    std::memcpy(bound.strides[top], strides[loop], sizeof strides[loop]);
  }
  bound.loop_count = top + 1;
}

// Calls body(result, a, b) with the start of each in every row, and every turn of the outer loop.
template <class T, class Body>
TE_INLINE void each_outer(const Bound<T>& bound, const Block& block, int64_t result_step,
                          const Body& body) {
  const program::Instruction& code = *bound.instruction;
  for (int64_t row = 0; row < block.count; ++row) {
    T* result = bound.result.of(block) + row * bound.result.stride;
    const T* a = bound.operands[0].of(block) + row * bound.operands[0].stride;
    const T* b = bound.operands[1].of(block) + row * bound.operands[1].stride;
    for (int64_t o = 0; o < code.loops.outer; ++o) {
      body(result + o * result_step, a + o * code.operands[0].strides[0],
           b + o * code.operands[1].strides[0]);
    }
  }
}

// A dot or a maximum.
template <class T, Op kOp>
struct Fold {
  using V = Vec<T>;
  static constexpr T kNeutral = kOp == Op::kDot ? 0 : -std::numeric_limits<T>::infinity();
  static constexpr int kChains = 4;  // independent sums hide the latency of each addition

  static TE_INLINE V combine(V x, V y) {
    return program::map<kOp == Op::kDot ? Op::kAdd : Op::kMaximum, T>(x, y, y);
  }

  template <bool kWhole>
  static TE_INLINE V term(At<T, kWhole> at, const T* a, int64_t a_step, const T* b,
                          int64_t b_step) {
    if constexpr (kOp == Op::kDot) return fetch(at, a, a_step) * fetch(at, b, b_step);
    return fetch(at, a, a_step);
  }

  template <class Term>
  static TE_INLINE V of_terms(int64_t count, const Term& term) {
    V sums[kChains];
    TE_UNROLL for (V& sum : sums) sum = splat<V>(kNeutral);
    int64_t i = 0;
    for (; i + kChains <= count; i += kChains) {
      TE_UNROLL for (int k = 0; k < kChains; ++k) sums[k] = combine(sums[k], term(i + k));
    }
    for (; i < count; ++i) sums[0] = combine(sums[0], term(i));
    return combine(combine(sums[0], sums[1]), combine(sums[2], sums[3]));
  }

  // The vectors run along the inner loop.
  static void run_across(const Bound<T>& bound, const Block& block) {
    const auto [outer, depth, inner] = bound.instruction->loops;
    const program::Access a_at = bound.instruction->operands[0],
                          b_at = bound.instruction->operands[1];
    each_outer(bound, block, inner,
               [&, depth = depth, inner = inner](T* result, const T* a, const T* b) TE_LAMBDA {
                 each_vector<T>({0, inner}, [&](auto at) TE_LAMBDA {
                   at.store(result, of_terms(depth, [&](int64_t d) TE_LAMBDA {
                              return term(at, a + d * a_at.strides[1], a_at.strides[2],
                                          b + d * b_at.strides[1], b_at.strides[2]);
                            }));
                 });
               });
  }

  // The vectors run along the depth.
  static void run_along(const Bound<T>& bound, const Block& block) {
    const int64_t depth = bound.instruction->loops.depth, inner = bound.instruction->loops.inner;
    const program::Access a_at = bound.instruction->operands[0],
                          b_at = bound.instruction->operands[1];
    const int64_t whole = depth / kLanes<T>;
    const At<T, false> rest{whole * kLanes<T>, int(depth % kLanes<T>)};
    each_outer(bound, block, inner, [&](T* result, const T* a, const T* b) TE_LAMBDA {
      const auto lanes_of = [&](int64_t i) TE_LAMBDA {
        const T *own_a = a + i * a_at.strides[2], *own_b = b + i * b_at.strides[2];
        const auto term_at = [&](auto at) TE_LAMBDA {
          return term(at, own_a, a_at.strides[1], own_b, b_at.strides[1]);
        };
        V sum = splat<V>(kNeutral);
        if (whole) {
          sum = of_terms(whole,
                         [&](int64_t v) TE_LAMBDA { return term_at(At<T, true>{v * kLanes<T>}); });
        }
        if (rest.count) sum = first_lanes<T>(rest.count) ? combine(sum, term_at(rest)) : sum;
        return sum;
      };
      const auto fold = [](V x, V y) TE_LAMBDA { return combine(x, y); };
      int64_t i = 0;
      // Many short sums, as over a filter's taps, share their shuffles.
      for (; i + kLanes<T> <= inner; i += kLanes<T>) {
        V square[kLanes<T>];
        for (int lane = 0; lane < kLanes<T>; ++lane) square[lane] = lanes_of(i + lane);
        store(result + i, fold_each<T>(square, fold));
      }
      for (; i < inner; ++i) result[i] = fold_lanes<T>(lanes_of(i), fold)[0];
    });
  }

  static typename Bound<T>::Kernel kernel(const program::Instruction& code) {
    const auto speed = [&](int loop, int64_t count) {
      const bool gathers = code.operands[0].strides[loop] > 1 || code.operands[1].strides[loop] > 1;
      return gathers ? 1 : lesser(count, kLanes<T>);
    };
    return speed(1, code.loops.depth) > speed(2, code.loops.inner) ? run_along : run_across;
  }
};

template <class T>
void run_cumsum(const Bound<T>& bound, const Block& block) {
  const int64_t depth = bound.instruction->loops.depth, inner = bound.instruction->loops.inner;
  const int64_t* strides = bound.instruction->operands[0].strides;
  each_outer(bound, block, depth * inner, [&](T* result, const T* a, const T*) {
    for (int64_t i = 0; i < inner; ++i) {
      T sum = 0;
      for (int64_t d = 0; d < depth; ++d) {
        result[d * inner + i] = sum += a[d * strides[1] + i * strides[2]];
      }
    }
  });
}

template <class T>
void run_take(const Bound<T>& bound, const Block& block) {
  const int64_t depth = bound.instruction->loops.depth, inner = bound.instruction->loops.inner;
  const int64_t* strides = bound.instruction->operands[0].strides;
  if (inner == 1) {  // as when a frame joins each channel's buffer
    return each_outer(bound, block, 1,
                      [=, step = strides[1]](T* result, const T* a, const T* index)
                          TE_LAMBDA { *result = a[program::safe_index(*index, depth) * step]; });
  }
  each_outer(bound, block, inner, [&](T* result, const T* a, const T* index) {
    const T* chosen = a + program::safe_index(*index, depth) * strides[1];
    each_vector<T>({0, inner}, [&](auto at) { at.store(result, fetch(at, chosen, strides[2])); });
  });
}

// For a total too, whose rows all add to the one result.
template <class T>
void run_put(const Bound<T>& bound, const Block& block) {
  const program::Instruction& code = *bound.instruction;
  const int64_t depth = code.loops.depth, inner = code.loops.inner;
  for (int64_t row = 0; code.op == Op::kPut && row < block.count; ++row) {
    zero(bound.result.of(block) + row * bound.result.stride, {0, depth * inner});
  }
  each_outer(bound, block, 0, [&](T* result, const T* a, const T* index) {
    T* chosen = result + program::safe_index(*index, depth) * inner;
    each_vector<T>({0, inner}, [&](auto at) {
      at.store(chosen, at.load(chosen) + fetch(at, a, code.operands[0].strides[2]));
    });
  });
}

template <class T>
void run_total(const Bound<T>& bound, const Block& block) {
  const T* rows = bound.operands[0].of(block);
  const int64_t stride = bound.operands[0].stride, count = block.count;
  T* sums = bound.result.data;
  each_vector<T>({0, bound.instruction->loops.inner}, [&](auto at) TE_LAMBDA {
    Vec<T> sum = at.load(rows);
    for (int64_t row = 1; row < count; ++row) sum += at.load(rows + row * stride);
    at.store(sums, at.load(sums) + sum);
  });
}

template <class T>
typename Bound<T>::Kernel kernel_of(const Bound<T>& bound) {
  switch (bound.instruction->op) {
#define TE_CASE(op, name, arity) \
  case Op::op:                   \
    return map_kernel<T, Op::op, arity>(bound);
    TE_MAPS(TE_CASE)
#undef TE_CASE
    case Op::kDot:
      return Fold<T, Op::kDot>::kernel(*bound.instruction);
    case Op::kMax:
      return Fold<T, Op::kMax>::kernel(*bound.instruction);
    case Op::kCumsum:
      return run_cumsum<T>;
    case Op::kTake:
      return run_take<T>;
    case Op::kPut:
    case Op::kPutTotal:
      return run_put<T>;
    case Op::kTotal:
      return run_total<T>;
    default:
      return nullptr;
  }
}

}  // namespace

template <class T>
void choose_kernel(Bound<T>& bound) {
  const bool maps = program::is_map(bound.instruction->op);
  if (maps) merge_loops(bound);
  bound.run = bound.run_two_loops = kernel_of(bound);
  if (maps && bound.loop_count > 2) bound.run = run_map_of_many_loops<T>;
}

template void choose_kernel(Bound<float>&);
template void choose_kernel(Bound<double>&);

}  // namespace torch_ext::cpu
