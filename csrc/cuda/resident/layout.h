// How the resident driver spreads a call over the device. None of this depends on the cell's type.
//
// A *job* is a few sequences in one direction. A *group* of blocks runs one job after another.
// Each block owns some units of every field, and each of its threads one unit of one sequence.
//
// In a stage's product, the weights are the 16-row operand of `mma` and the sequences
// the other. A warp has a tile of 16 units and a part of the depth. It takes that part in *chunks*
// of 64 bytes, of which a lane has 16 adjacent ones: any order of depth serves, if both operands
// share it. A *slot* is a chunk of one gate's tile, 32 bytes in every thread: the fragments
// of two `mma`.
#pragma once

#include <optional>

#include "cuda/resident/rows.h"

namespace torch_ext::cuda::resident {

constexpr int kTile = 16, kColumns = 8, kChunkBytes = 64, kWarps = kThreads / kWarp;
constexpr int kSlotBytes = 2 * sizeof(uint4) * kThreads;
constexpr int kMaxStatistics = 8;  // of one exchange, each a mean and a sum of squares

struct StageLayout {
  int rows;    // units that have a result
  int gates;   // results for each of them: the stage's targets forward, and one backward
  int chunks;  // of each warp
  int first_slot;
  int mail, mail_stride;  // where the operand's rows lie in a mailbox, in bytes
};

// A warp's sums for one unit and sequence, which move in one access.
template <int kGates>
struct alignas(kGates > 1 ? 16 : 4) Partial {
  static_assert(kGates <= 4);
  float gates[kGates];
};

// Between sequences, in Partials. It spreads a warp over the banks.
TE_INLINE int partial_stride(int units, int gates) { return units + (gates > 1 ? 1 : 4); }

// What the kernel's code is fixed on.
struct Build {
  bool backward;
  int gates;            // the most results that a stage has for a unit
  int register_chunks;  // of the first stage; the other slots lie in shared memory
  int vector_gates;     // a unit's element of block k of vector s is at s * vector_gates + k,
  int vector_stride;    // in a row of this many
};

struct Layout {
  Format operand;  // float32 stands for three TF32 products
  int tiles;       // of a block, a power of two
  int units, parts, sequences;
  int blocks, groups;
  int64_t jobs_per_direction;
  FixedList<StageLayout, kMaxProducts> stages;  // by stage
  int slots, register_slots;

  // A group has two mailboxes, used in turn, and two tables of statistics. They lie in shared
  // memory if it is a single block.
  int mailbox_bytes, table_bytes;
  int rows, partials, vectors, post,
      shared_bytes;  // offsets in shared memory, which starts with slots

  TE_INLINE bool alone() const { return blocks == 1; }
  TE_INLINE int post_bytes() const { return 2 * (mailbox_bytes + table_bytes); }
  TE_INLINE int segments() const { return blocks * tiles; }  // runs of kTile units in a row
};

struct Choice {
  Layout layout;
  double microseconds;  // an estimate for one step of the whole batch
};

// The fastest layout, if any fits. capacity(shared bytes) gives the blocks that can run at once.
std::optional<Choice> choose_layout(const Recurrence<float>& call, Build build,
                                    int (*capacity)(int64_t));

// The weights as the blocks hold them, and what the blocks share, zeroed.
struct Packed {
  const uint4* slots;    // [direction][block][slot][fragment][thread]
  const float* vectors;  // [direction][unit][vector_stride]; zero where there is none
  char* post;            // [group][kCounterBytes + post_bytes], unless each block is alone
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

}  // namespace torch_ext::cuda::resident
