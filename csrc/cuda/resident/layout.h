// How the resident driver spreads a call over the device. None of this depends on the cell's type.
//
// A *job* is a few sequences in one direction. A *group* of blocks runs one job after another.
// Each block owns some units of every field, and each of its threads one unit of one sequence.
//
// In a stage's product, the weights are the 16-row operand of `mma` and the sequences the other. A
// warp has a tile of 16 units and a part of the depth. It takes that part in *chunks* of 64 bytes,
// of which a lane has 16 adjacent ones: any order of depth serves, if both operands share it. A
// *slot* is a chunk of one gate's weights, 32 bytes in every thread: the fragments of two `mma`.
// Forward, the gates share a chunk of the operand and each has a result. Backward, each has its own
// chunk, and they share the result.
#pragma once

#include <optional>

#include "cuda/block.h"
#include "cuda/resident/rows.h"

namespace torch_ext::cuda::resident {

constexpr int kTile = 16, kColumns = 8, kChunkBytes = 64, kWarps = kThreads / kWarp;
constexpr int kSlotBytes = 2 * sizeof(uint4) * kThreads;
constexpr int kMaxStatistics = 8;  // of one exchange, each a mean and a sum of squares

struct StageLayout {
  int rows, depth;  // units that have a result, and units of the operand
  int gates;        // the stage's targets
  int chunks;       // of each warp
  int first_slot;
  int operand, operand_stride;  // bytes in an exchange buffer, as [sequence][chunk][gate]
};

// A warp's sums for one unit and sequence, which move in one access.
template <int kResults>
struct alignas(kResults > 1 ? 16 : 4) Partial {
  static_assert(kResults <= 4);
  float results[kResults];
};

// What the kernel's code is fixed on.
struct Build {
  bool backward, plain;
  int gates;            // the most that a stage has
  int register_chunks;  // of the first stage; the other slots lie in shared memory
  int vector_stride;    // of a unit's row, which has block k of vector s at s * gates + k
  int step_rows_bytes;

  TE_INLINE constexpr int results() const { return backward ? 1 : gates; }
  TE_INLINE constexpr int operands() const { return backward ? gates : 1; }
  // A step with options takes longer than a trip to memory, and has many fields.
  TE_INLINE constexpr int steps_ahead() const { return plain ? 3 : 1; }
};

// What a group is, and so where its blocks exchange their values.
enum class Scope {
  kBlock,    // in shared memory
  kCluster,  // in each other's shared memory; for plain cells, from sm_90 on
  kGrid,     // in global memory; the launch is cooperative
};

struct Layout {
  Format operand;  // float32 stands for three TF32 products
  Scope scope;
  int tiles, sequences, parts;  // of a block, each a power of two
  int units, blocks, groups, jobs_per_direction;
  FixedList<StageLayout, kMaxProducts> stages;
  int slots, register_slots;
  int partial_stride;  // between sequences, in Partials
  int part_bytes;      // of all the sequences' Partials
  int prefetch_bytes;  // of one step

  // A group has two exchange buffers, used in turn, and two tables of statistics.
  int buffer_bytes, statistics_bytes;
  // Offsets in shared memory, which starts with slots.
  int partials, exchange, barriers, rows, vectors, prefetched, shared_bytes;

  // Where a byte of a sequence's operand lies in an exchange buffer, for the first of `gates`.
  TE_INLINE int operand_at(int stage, int row, unsigned byte, int gates) const {
    return stages[stage].operand + row * stages[stage].operand_stride +
           byte / kChunkBytes * (gates * kChunkBytes) + byte % kChunkBytes;
  }
  TE_INLINE int exchange_bytes() const { return 2 * (buffer_bytes + statistics_bytes); }
  TE_INLINE int segments() const { return blocks * tiles; }  // runs of kTile units in a row
};

struct Choice {
  Layout layout;
  double microseconds;  // an estimate for one step of the whole batch
};

// The fastest layout, if any fits.
std::optional<Choice> choose_layout(const Recurrence<float>& call, Build build,
                                    const Occupancy& occupancy);

// The weights as the blocks hold them, and what the blocks share, zeroed.
struct Packed {
  const uint4* slots;    // [direction][block][slot][fragment][thread]
  const float* vectors;  // [direction][unit][vector_stride]; zero where there is none
  char* exchange;        // [group][kCounterBytes + exchange_bytes], for Scope::kGrid
};

constexpr int kCounterBytes = 128;

// `packed` points into the result.
runtime::Buffer<char> pack(const Loop<float>& loop, Build build, const Layout& layout,
                           Packed& packed);

// The bits of an operand. The tensor cores would cut TF32 short, so it is rounded here.
TE_DEVICE unsigned operand_bits(float x, Format operand) {
  if (is_half(operand)) return half_bits(x, operand);
  return __float_as_uint(x) + (operand == Format::kTensorFloat32 && x == x ? 0x1000 : 0);
}

// Keeps a value in a register, which the compiler would work out again in every step. The whole
// warp must call this.
TE_DEVICE int pinned(int x) { return __shfl_xor_sync(kAllLanes, x, 0); }

// An operand type that the compiler knows.
template <Format kFormat>
struct Known {
  static constexpr Format value = kFormat;
  TE_INLINE constexpr operator Format() const { return kFormat; }
};

// Calls body(Known<operand>{}).
template <class Body>
TE_DEVICE void with_known(Format operand, const Body& body) {
  if (operand == Format::kBFloat16) return body(Known<Format::kBFloat16>{});
  if (operand == Format::kFloat16) return body(Known<Format::kFloat16>{});
  if (operand == Format::kTensorFloat32) return body(Known<Format::kTensorFloat32>{});
  body(Known<Format::kFloat32>{});
}

template <Format kFormat, class Body>
TE_DEVICE void with_known(Known<kFormat> operand, const Body& body) {
  body(operand);
}

}  // namespace torch_ext::cuda::resident
