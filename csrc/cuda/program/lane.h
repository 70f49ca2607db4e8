// One thread's work in each kind of command, for one step of one sequence.
#pragma once

#include "cuda/block.h"
#include "cuda/program/maps.h"

namespace torch_ext::cuda::interpreter {

// Of this block's tile.
TE_DEVICE int64_t first_sequence(int lanes) {
  return int64_t(blockIdx.x / blocks_per_tile(lanes)) * tile_rows(lanes);
}

template <class T>
struct Lane {
  const Sequences& sequences;
  int index, lanes;
  int row;  // in the tile
  int64_t frame;

  TE_DEVICE int64_t sequence() const { return first_sequence(lanes) + row; }

  TE_DEVICE T* row_of(const Vector& vector) const {
    return reinterpret_cast<T*>(vector.data) + int64_t(row) * vector.row_stride;
  }

  // Every lane of a warp must make this call.
  TE_DEVICE void run(const Command& command) const {
    const Op op = command.op;
    if (program::is_map(op)) return map(command);
    if (op == Op::kDot) return fold<Op::kAdd>(command);
    if (op == Op::kMax) return fold<Op::kMaximum>(command);
    if (op == Op::kInput || op == Op::kOutput) return move(command);
    for (int element = index; element < command.count; element += lanes) rare(command, element);
  }

 private:
  static constexpr int kAtOnce = kIsLean<T> ? 1 : 4;  // loads in flight, for each operand

  TE_DEVICE void map(const Command& command) const {
    const Op op = command.op;
    const int count = command.count, arity = arity_of(op);
    const bool is_flat = command.flags & kFlat;
    T* result = row_of(command.vectors[kResult]);
    for (int first = index; first < count; first += kAtOnce * lanes) {
      unsigned o[kAtOnce] = {}, d[kAtOnce] = {}, i[kAtOnce];
      unroll<kAtOnce>(
          [&](auto k) { i[k] = first + k * lanes < count ? first + k * lanes : first; });
      if (!is_flat) {
        const Divisor inner = command.inner, depth = command.depth;
        unroll<kAtOnce>([&](auto k) {
          const unsigned line = inner.quotient(i[k]);
          i[k] -= line * inner.count;
          o[k] = depth.quotient(line);
          d[k] = line - o[k] * depth.count;
        });
      }
      T x[3][kAtOnce] = {};
      unroll<3>([&](auto v) {
        if (v >= arity) return;
        const T* from = row_of(command.vectors[v]);
        const unsigned strides[] = {unsigned(command.outer_strides[v]),
                                    unsigned(command.depth_strides[v]),
                                    unsigned(command.vectors[v].inner_stride)};
        unroll<kAtOnce>([&](auto k) {
          x[v][k] = from[o[k] * strides[0] + d[k] * strides[1] + i[k] * strides[2]];
        });
      });
      apply_map(op, x);
      unroll<kAtOnce>([&](auto k) {
        if (first + k * lanes < count) result[first + k * lanes] = x[0][k];
      });
    }
  }

  // Where operand v's line along the depth starts, for element [o][i].
  TE_DEVICE const T* line_of(const Command& command, int v, unsigned element) const {
    const unsigned o = command.inner.quotient(element), i = element - o * command.inner.count;
    const Vector& vector = command.vectors[v];
    return row_of(vector) + (o * command.outer_strides[v] + i * vector.inner_stride);
  }

  template <Op kCombine>
  TE_DEVICE void fold(const Command& command) const {
    constexpr bool kIsDot = kCombine == Op::kAdd;
    const auto combine = [](T x, T y) { return program::map<kCombine, T>(x, y, y); };
    const int shift = command.detail, sharing = 1 << shift, own = index & (sharing - 1);
    const int count = command.count, a_stride = command.depth_strides[0],
              b_stride = command.depth_strides[1];
    for (int first = index / kWarp * kWarp >> shift; first < count; first += lanes >> shift) {
      const int element = first + (index % kWarp >> shift);
      const int depth = element < count ? command.depth.count : 0;
      const T *a = line_of(command, 0, element), *b = line_of(command, 1, element);
      const T neutral = kIsDot ? T(0) : -T(INFINITY);
      T sum = neutral;
      TE_NO_UNROLL for (int next = own; next < depth; next += kAtOnce * sharing) {
        T terms[kAtOnce];
        unroll<kAtOnce>([&](auto k) {
          const int d = next + k * sharing;
          terms[k] = d < depth ? a[d * a_stride] : neutral;
          if constexpr (kIsDot) terms[k] *= d < depth ? b[d * b_stride] : 0;
        });
        unroll<kAtOnce>([&](auto k) { sum = combine(sum, terms[k]); });
      }
      TE_NO_UNROLL for (int distance = 1; distance < sharing; distance *= 2) {
        sum = combine(sum, __shfl_xor_sync(kAllLanes, sum, distance));
      }
      if (own == 0 && element < count) row_of(command.vectors[kResult])[element] = sum;
    }
  }

  // From or to one of the call's tensors. One that is absent reads as zeros.
  TE_DEVICE void move(const Command& command) const {
    const SequenceTensor tensor = command.tensor;
    const Steps<T> steps{reinterpret_cast<T*>(tensor.data), tensor.sequence_stride,
                         tensor.step_stride};
    T* outside = steps.data ? sequences.batch.at(steps, sequence(), frame) : nullptr;
    const bool reads = command.op == Op::kInput;
    const T* from = reads ? outside : row_of(command.vectors[0]);
    T* to = reads ? row_of(command.vectors[kResult]) : outside;
    const int count = command.count;
    TE_NO_UNROLL for (int first = index; first < count; first += kAtOnce * lanes) {
      T x[kAtOnce];
      unroll<kAtOnce>(
          [&](auto k) { x[k] = from && first + k * lanes < count ? from[first + k * lanes] : 0; });
      unroll<kAtOnce>([&](auto k) {
        if (first + k * lanes < count) to[first + k * lanes] = x[k];
      });
    }
  }

  TE_DEVICE void rare(const Command& command, unsigned element) const {
    T* result = row_of(command.vectors[kResult]);
    const int depth = command.depth.count, inner = command.inner.count;
    const int line = command.inner.quotient(element), i = element - line * inner;
    const T *a = line_of(command, 0, element), *indices = row_of(command.vectors[1]);
    const auto index_at = [&](int o) {
      return int(program::safe_index(indices[o * command.outer_strides[1]], depth));
    };
    if (command.op == Op::kNoise) {
      const program::Noise noise(*sequences.seed, command.detail, sequence(), frame);
      result[element] = T(noise.bits(element)) * T(program::Noise::kScale);
    } else if (command.op == Op::kRequire) {
      if (*a == 0) report_failure(command.detail);
    } else if (command.op == Op::kTake) {
      result[element] = a[index_at(line) * command.depth_strides[0]];
    } else if (command.op == Op::kCumsum) {
      T sum = 0;
      TE_NO_UNROLL for (int d = 0; d < depth; ++d) {
        result[(line * depth + d) * inner + i] = sum += a[d * command.depth_strides[0]];
      }
    } else {  // a put, whose lines are its depths
      const T* column = row_of(command.vectors[0]) + i * command.vectors[0].inner_stride;
      T sum = 0;
      TE_NO_UNROLL for (int o = 0; o < command.outer; ++o) {
        if (index_at(o) == line) sum += column[o * command.outer_strides[0]];
      }
      result[element] = sum;
    }
  }

  static constexpr int kFailureCount = std::size(program::kFailures);

  template <int kSlot = 0>
  static TE_DEVICE void report_failure(int slot) {
    constexpr const char* kMessage = program::kFailures[kSlot];
    if (slot == kSlot) fail_assertion(kMessage);
    if constexpr (kSlot + 1 < kFailureCount) report_failure<kSlot + 1>(slot);
  }
};

}  // namespace torch_ext::cuda::interpreter
