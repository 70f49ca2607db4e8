// A block's share of the recurrent weights, and their products on the tensor cores.
#pragma once

#include "cuda/resident/layout.h"

namespace torch_ext::cuda::resident {

// No stage has more than kGates gates. kChunks of the first stage's chunks lie in registers.
template <int kGates, int kChunks, bool kBackward, bool kPlain>
class Weights {
 public:
  static constexpr int kResults = kBackward ? 1 : kGates, kOperands = kBackward ? kGates : 1;

  TE_DEVICE explicit Weights(const Layout& layout) : layout_(layout) {
    const int tile = threadIdx.x / kWarp & (layout.tiles - 1), row = threadIdx.x % 4 * 2;
    const int unit = tile * kTile + threadIdx.x % kWarp / 4;
    first_operand_ = pinned(operand_of(0));
    own_partial_ = pinned(partial_at(part(), row, unit));
    own_rows_ = pinned(part() < layout.parts ? greater(0, layout.sequences - row) : kNone);
  }

  // A thread only ever reads its own part of a slot, so this needs no barrier.
  TE_DEVICE void load(const Packed& packed, int direction) {
    const int64_t block = direction * layout_.blocks + blockIdx.x;
    const uint4* slots = packed.slots + block * layout_.slots * 2 * kThreads + threadIdx.x;
#pragma unroll 1
    for (int i = 2 * layout_.register_slots; i < 2 * layout_.slots; ++i) {
      copy_async(shared_slots() + (i - 2 * layout_.register_slots) * kThreads,
                 slots + i * kThreads);
    }
    commit_copies();
    // Without branches, so that all the loads are in flight together. An absent slot repeats the
    // first: nothing reads its result, or its operand is zero.
    const StageLayout& stage = layout_.stages[0];
    unroll<kChunks * kGates * 2>([&](auto i) {
      const int k = i / 2 / kGates, gate = i / 2 % kGates;
      const int slot = k < stage.chunks && gate < stage.gates ? k * stage.gates + gate : 0;
      held_[k][gate][i % 2] = slots[(2 * slot + i % 2) * kThreads];
    });
    wait_for_copies<0>();
  }

  // This warp's part of a stage's product, whose operand has arrived. `zero` is zero, but seems to
  // the compiler to change from step to step.
  template <Format kOperand, class Exchange>
  TE_DEVICE void multiply(int index, const Exchange& exchange, unsigned zero) const {
    const StageLayout& stage = layout_.stages[index];
    if (own_rows_ == kNone) return;
    const int start = exchange.buffer() + (index == 0 ? first_operand_ : operand_of(index));
    const auto read = [&](auto& x, int first) {
      exchange.template read<kChunkBytes, kOperands>(x, start + first * kOperands * kChunkBytes,
                                                     stage.chunks - first);
    };

    Sums sums{};
    if (index == 0) add_held<kOperand, 0>(sums, stage.chunks, nullptr, zero, read);
    const int gates = kPlain ? kGates : stage.gates;
#pragma unroll 1
    for (int first = index > 0 ? 0 : kChunks; first < stage.chunks; first += kSharedAtOnce) {
      uint4 x[kSharedAtOnce * kOperands] = {};
      read(x, first);
      unroll<kSharedAtOnce>([&](auto i) {
        if (i > 0 && first + i >= stage.chunks) return;
        const int slot = stage.first_slot + (first + i) * gates - layout_.register_slots;
        unroll<kGates>([&](auto gate) {
          if (gate > 0 && gate >= gates) return;
          const uint4* own = shared_slots() + 2 * (slot + gate) * kThreads;
          add_slot<kOperand>(sums, i, gate, x, zero, own[0], own[kThreads]);
        });
      });
    }

    unroll<4>([&](auto i) {
      const auto total = [&](int chain) {
        const float sum = sums.main[chain][i];
        return kOperand == Format::kFloat32 ? sum + sums.rest[chain][i] : sum;
      };
      Partial<kResults> own;
      unroll<kResults>([&](auto result) { own.results[result] = total(result); });
      unroll<kChains, kResults>([&](auto chain) { own.results[0] += total(chain); });
      if (i % 2 < own_rows_)
        partial(own_partial_)[i % 2 * layout_.partial_stride + i / 2 * 8] = own;
    });
  }

  // A unit's results, after a barrier.
  TE_DEVICE Partial<kResults> sum_parts(int row, int unit) const {
    const int first = partial_at(0, row, unit);
    Partial<kResults> sum = *partial(first);
    const auto add_parts = [&](auto parts) {
      unroll<decltype(parts)::value, 1>([&](auto part) {
        const Partial<kResults> own = *partial(first + part * layout_.part_bytes);
        unroll<kResults>([&](auto result) { sum.results[result] += own.results[result]; });
      });
    };
    // A branch for each count, so that all the loads are in flight together.
    if (layout_.parts > 2) {
      layout_.parts == 4 ? add_parts(Constant<4>{}) : add_parts(Constant<8>{});
    } else if (layout_.parts == 2) {
      add_parts(Constant<2>{});
    }
    return sum;
  }

 private:
  // Independent chains hide an instruction's latency: the gates', or parts of a single one's.
  static constexpr int kChains = kGates > 1 ? kGates : 2;
  // The chunks whose operands are read together, as far as the registers allow.
  template <Format kOperand>
  static constexpr int kAtOnce =
      kOperands == 1 ? kChunks : (kPlain ? 3 : 2) - (kOperand == Format::kFloat32);
  static constexpr int kSharedAtOnce = kOperands > 1 ? 1 : 2;

  struct Sums {
    float main[kChains][4], rest[kChains][4];
  };

  TE_DEVICE uint4* shared_slots() const { return shared_memory<uint4>() + threadIdx.x; }

  TE_DEVICE int part() const { return threadIdx.x / kWarp >> (__ffs(layout_.tiles) - 1); }

  // Where this lane starts to read. Columns past the block's sequences repeat others.
  TE_DEVICE int operand_of(int stage) const {
    const int byte = part() * layout_.stages[stage].chunks * kChunkBytes + threadIdx.x % 4 * 16;
    return layout_.operand_at(stage, threadIdx.x / 4 & (layout_.sequences - 1), byte, kOperands);
  }

  TE_DEVICE int partial_at(int part, int row, int unit) const {
    return layout_.partials + part * layout_.part_bytes +
           (row * layout_.partial_stride + unit) * sizeof(Partial<kResults>);
  }

  static TE_DEVICE Partial<kResults>* partial(int offset) {
    return reinterpret_cast<Partial<kResults>*>(shared_memory<char>() + offset);
  }

  // float32 is three TF32 products, of each operand's high part and its remainder. The small ones
  // have sums of their own, since the tensor cores round a sum towards zero.
  template <Format kOperand>
  static TE_DEVICE void add(float (&main)[4], float (&rest)[4], const unsigned (&a)[4],
                            const unsigned (&b)[2], unsigned zero) {
    if constexpr (kOperand != Format::kFloat32) {
      mma<kOperand>(main, a, b);
    } else {
      constexpr Format kTf32 = Format::kTensorFloat32;
      constexpr unsigned kHighBits = 0xffffe000;
      const auto minus = [](unsigned x, unsigned y) {
        return __float_as_uint(__uint_as_float(x) - __uint_as_float(y));
      };
      unsigned a_low[4], b_high[2], b_low[2];
      // Without `zero` the compiler would keep the weights' remainders too, and run out of
      // registers.
      unroll<4>([&](auto i) { a_low[i] = minus(a[i], a[i] & (kHighBits | zero)); });
      unroll<2>([&](auto i) {
        b_high[i] = (b[i] + 0x1000) & kHighBits;  // rounded, so that the errors have both signs
        b_low[i] = minus(b[i], b_high[i]);
      });
      mma<kTf32>(rest, a_low, b_high);
      mma<kTf32>(main, a, b_high);
      mma<kTf32>(rest, a, b_low);
    }
  }

  // `x` has the operands of several chunks.
  template <Format kOperand>
  static TE_DEVICE void add_slot(Sums& sums, int chunk, int gate, const uint4* x, unsigned zero,
                                 uint4 first, uint4 second) {
    const int chain = kGates > 1 ? gate : chunk % 2;
    const uint4 own = x[chunk * kOperands + (kBackward ? gate : 0)];
    float (&main)[4] = sums.main[chain], (&rest)[4] = sums.rest[chain];
    add<kOperand>(main, rest, {first.x, first.y, first.z, first.w}, {own.x, own.y}, zero);
    add<kOperand>(main, rest, {second.x, second.y, second.z, second.w}, {own.z, own.w}, zero);
  }

  // Adds the chunks from kChunk on that lie in registers. The
  // tests nest, or the compiler would step through the instructions of the absent ones.
  template <Format kOperand, int kChunk, class Read>
  TE_DEVICE void add_held(Sums& sums, int chunks, const uint4* x, unsigned zero,
                          const Read& read) const {
    constexpr int kBatch = kAtOnce<kOperand>;
    uint4 fresh[(kChunks - kChunk < kBatch ? kChunks - kChunk : kBatch) * kOperands] = {};
    if constexpr (kChunk % kBatch == 0) read(fresh, kChunk), x = fresh;
    unroll<kGates>([&](auto gate) {
      const uint4(&slot)[2] = held_[kChunk][gate];
      add_slot<kOperand>(sums, kChunk % kBatch, gate, x, zero, slot[0], slot[1]);
    });
    if constexpr (kChunk + 1 < kChunks) {
      if (kChunk + 1 < chunks) add_held<kOperand, kChunk + 1>(sums, chunks, x, zero, read);
    }
  }

  const Layout& layout_;
  int first_operand_, own_partial_;
  int own_rows_;  // the sequences from this lane's first on, or kNone if the warp has no part
  uint4 held_[kChunks][kGates][2];
};

}  // namespace torch_ext::cuda::resident
