// A block's share of the recurrent weights, and their products on the tensor cores.
#pragma once

#include "cuda/resident/exchange.h"

namespace torch_ext::cuda::resident {

// No stage has more than kGates results per unit. kChunks of the first stage's lie in registers.
template <int kGates, int kChunks>
class Weights {
 public:
  TE_DEVICE explicit Weights(const Layout& layout) : layout_(layout) {}

  // A thread only ever reads its own part of a slot, so this needs no barrier.
  TE_DEVICE void load(const Packed& packed, int direction) {
    const int64_t block = direction * layout_.blocks + blockIdx.x;
    const uint4* slots = packed.slots + block * layout_.slots * 2 * kThreads + threadIdx.x;
    const StageLayout& shape = layout_.stages[0];
    unroll<kChunks * kGates * 2>([&](auto i) {
      const int k = i / 2 / kGates, gate = i / 2 % kGates;
      held_[k][gate][i % 2] = k < shape.chunks && gate < shape.gates
                                  ? slots[((k * shape.gates + gate) * 2 + i % 2) * kThreads]
                                  : uint4{};
    });
    for (int i = 2 * layout_.register_slots; i < 2 * layout_.slots; ++i) {
      shared_slots()[(i - 2 * layout_.register_slots) * kThreads] = slots[i * kThreads];
    }
  }

  // This thread's results of a stage's product, whose operand has arrived. `zero` is zero, but
  // seems to the compiler to change from step to step.
  TE_DEVICE void multiply(int stage, const Exchange& exchange, unsigned zero, int row, int unit,
                          float (&sums)[kGates]) const {
    switch (layout_.operand) {
      case Format::kBFloat16:
        partial_sums<Format::kBFloat16>(stage, exchange, zero);
        break;
      case Format::kFloat16:
        partial_sums<Format::kFloat16>(stage, exchange, zero);
        break;
      case Format::kTensorFloat32:
        partial_sums<Format::kTensorFloat32>(stage, exchange, zero);
        break;
      default:
        partial_sums<Format::kFloat32>(stage, exchange, zero);
    }
    __syncthreads();
    unroll<kGates>([&](auto gate) { sums[gate] = 0; });
    if (row >= layout_.sequences) return;
    // A loop for each count, so that all the loads are in flight together.
    unroll<4>([&](auto power) {
      constexpr int kParts = 1 << decltype(power)::value;
      if (layout_.parts != kParts) return;
      unroll<kParts>([&](auto part) {
        const Partial<kGates> own = *partial(part, row, unit);
        unroll<kGates>([&](auto gate) { sums[gate] += own.gates[gate]; });
      });
    });
  }

 private:
  // Independent chains hide an instruction's latency: the gates', or parts of a single one's.
  static constexpr int kChains = kGates > 1 ? kGates : 2;
  static constexpr int kAtOnce = kChunks < 8 ? kChunks : 8, kSharedAtOnce = kGates > 1 ? 2 : 4;

  struct Sums {
    float main[kChains][4], rest[kChains][4];
  };

  TE_DEVICE uint4* shared_slots() const { return shared_memory<uint4>() + threadIdx.x; }

  TE_DEVICE Partial<kGates>* partial(int part, int row, int unit) const {
    return reinterpret_cast<Partial<kGates>*>(shared_memory<char>() + layout_.partials) +
           ((part * layout_.sequences + row) * partial_stride(layout_.units, kGates) + unit);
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

  template <Format kOperand>
  static TE_DEVICE void add_slot(Sums& sums, int chain, uint4 first, uint4 second, uint4 x,
                                 unsigned zero) {
    float (&main)[4] = sums.main[chain], (&rest)[4] = sums.rest[chain];
    constexpr bool kSpare = kGates == 1 && kOperand != Format::kFloat32;
    add<kOperand>(main, rest, {first.x, first.y, first.z, first.w}, {x.x, x.y}, zero);
    add<kOperand>(kSpare ? rest : main, rest, {second.x, second.y, second.z, second.w}, {x.z, x.w},
                  zero);
  }

  template <Format kOperand>
  TE_DEVICE void partial_sums(int stage, const Exchange& exchange, unsigned zero) const {
    const StageLayout& shape = layout_.stages[stage];
    const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
    const int tile = warp & (layout_.tiles - 1), part = warp * layout_.parts / kWarps;
    // Columns past the block's sequences repeat others, and chunks past the last repeat that one.
    const int start =
        exchange.mail(shape, g & (layout_.sequences - 1)) + part * kChunkBytes + 16 * q;
    const auto chunk = [&](int k) {
      return start + (k < shape.chunks ? k : shape.chunks - 1) * layout_.parts * kChunkBytes;
    };

    Sums sums{};
    unroll<(kChunks + kAtOnce - 1) / kAtOnce>([&](auto batch) {
      constexpr int kFirst = decltype(batch)::value * kAtOnce;
      constexpr int kCount = kChunks - kFirst < kAtOnce ? kChunks - kFirst : kAtOnce;
      if (stage > 0 || kFirst >= shape.chunks) return;
      uint4 x[kCount];
      exchange.read(x, [&](int i) { return chunk(kFirst + i); });
      unroll<kCount>([&](auto i) {
        if (kFirst + i >= shape.chunks) return;
        unroll<kGates>([&](auto gate) {
          const uint4(&slot)[2] = held_[kFirst + i][gate];
          add_slot<kOperand>(sums, kGates > 1 ? +gate : i % 2, slot[0], slot[1], x[i], zero);
        });
      });
    });
#pragma unroll 1
    for (int first = stage > 0 ? 0 : kChunks; first < shape.chunks; first += kSharedAtOnce) {
      uint4 x[kSharedAtOnce];
      exchange.read(x, [&](int i) { return chunk(first + i); });
      unroll<kSharedAtOnce * kGates>([&](auto index) {
        const int i = index / kGates, gate = index % kGates;
        if (first + i >= shape.chunks || gate >= shape.gates) return;
        const int slot =
            shape.first_slot + (first + i) * shape.gates + gate - layout_.register_slots;
        const uint4* own = shared_slots() + 2 * slot * kThreads;
        add_slot<kOperand>(sums, kGates > 1 ? gate : i % 2, own[0], own[kThreads], x[i], zero);
      });
    }

    if (2 * q >= layout_.sequences) return;
    unroll<4>([&](auto i) {
      Partial<kGates> own;
      unroll<kGates>([&](auto gate) {
        float& sum = own.gates[gate] = sums.main[gate][i];
        if (kGates == 1 || kOperand == Format::kFloat32) sum += sums.rest[gate][i];
        if (kGates == 1) sum += sums.main[1][i] + sums.rest[1][i];
      });
      *partial(part, 2 * q + i % 2, tile * kTile + g + 8 * (i / 2)) = own;
    });
  }

  const Layout& layout_;
  uint4 held_[kChunks][kGates][2];
};

}  // namespace torch_ext::cuda::resident
