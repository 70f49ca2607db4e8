// What the interpreter's kernel runs. routine.h writes it, from a plan's instructions.
//
// A block takes a *tile* of one to eight sequences through some steps, and gives each sequence an
// equal share of its threads, the *lanes*. Element e of an instruction is lane e % lanes's work.
#pragma once

#include "core/batch.h"
#include "cuda/launch.h"
#include "program/graph.h"

// The interpreter should fit the instruction cache.
#define TE_NO_UNROLL _Pragma("unroll 1")

namespace torch_ext::cuda::interpreter {

using program::Op;

constexpr int kWarps = kThreads / kWarp, kMostTileRows = kWarps;

// Which row of a buffer holds the value of a sequence at a step.
enum class Rows : std::uint8_t {
  kOne,
  kBySequence,
  kByPart,    // [blockIdx.y][sequence]
  kInWindow,  // [step of the window][sequence]
  kInRecord,  // [step][sequence]
  // In shared memory, where an address is an offset until the kernel starts.
  kInTile,
  kInTwoTiles,  // which the steps use in turn
};

// Exact for numbers below 2**29.
struct Divisor {
  unsigned count, factor, shift;

  static Divisor of(int64_t count) {
    unsigned shift = 29;
    while (int64_t(1) << (shift - 29) < count) ++shift;
    return {unsigned(count), unsigned((int64_t(1) << shift) / count + 1), shift};
  }
  TE_INLINE unsigned quotient(unsigned x) const { return std::uint64_t(x) * factor >> shift; }
};

struct alignas(16) Vector {
  char* data;
  int row_stride, inner_stride;
};

// A product's matrix as [trip][tile of columns][lane] of 16 bytes. products.h has the rest.
struct PackedMatrix {
  const uint4* data;
  int tiles, trips;
  int shared_offset, shared_trips;  // the first trips are in shared memory too
};

struct SequenceTensor {
  char* data;
  int64_t sequence_stride, step_stride;
};

constexpr int kResult = 3;

enum Flag : unsigned {
  kRunsWhenLive = 1,
  kRunsAtCuts = 2,  // where `reset` cuts the sequence
  kWaits = 4,       // it starts with a barrier
  kFlat = 8,        // a map whose operands need only their inner strides
  kNarrow = 16,     // a flat map in shared memory, with at most one element for each lane
  kCheap = 32,      // a map that takes less time than a branch
};

struct alignas(16) CommandHead {
  Op op;
  int count;  // of the elements, or for a fold or a cumsum, of the lines along the depth
  unsigned flags;
  int detail;  // a slot, or the log2 of the lanes that share a sum or a tile's columns
};

// Sources are all kInput here, and sinks kOutput.
struct Command : CommandHead {
  Vector vectors[4];  // the operands, and the result. A narrow map's lacking ones are its first
  int outer_strides[3], depth_strides[3];
  Rows rows[4];
  int outer;
  Divisor depth, inner;
  union {
    PackedMatrix matrix;
    SequenceTensor tensor;
  };
};

// Some 32-bit words of each of a tile's rows, between global and shared memory.
struct alignas(16) Transfer {
  unsigned* global;
  int64_t global_stride;
  int shared_offset, shared_stride, count;
  Rows rows;
  bool stores;
};

// The tables lie in this order, in global and in shared memory.
struct Tables {
  const uint4* data;
  int commands;
  int outer_transfers;  // before the first step and after the last
  int step_transfers;   // loads for the next step, and stores of the step before

  // The kernel reads one command ahead.
  TE_INLINE int bytes() const {
    return (commands + 1) * sizeof(Command) + (outer_transfers + step_transfers) * sizeof(Transfer);
  }
};

// What all launches of a call have in common. Steps count in the order of running.
struct Sequences {
  Batch batch;
  bool reverse, backward;
  Steps<const bool> reset;
  const int64_t* seed;
  Format operand;  // of the packed matrices; float64 if and only if the arithmetic is
};

struct Launch {
  Sequences sequences;
  Tables tables;
  int values;   // bytes of shared memory, which the tables follow
  int lanes;    // more than a block's threads if several blocks share each sequence
  Range steps;  // which the rows of the grid share out
  int64_t window_begin;
};

TE_INLINE int tile_rows(int lanes) { return lanes < kThreads ? kThreads / lanes : 1; }
TE_INLINE int blocks_per_tile(int lanes) { return lanes < kThreads ? 1 : lanes / kThreads; }

// float64 serves for checking results, and gets none of the code that only saves time.
template <class T>
constexpr bool kIsLean = sizeof(T) == 8;

void interpret(const Launch& launch, int parts);

// Whether the interpreter's products can take half types on this device.
bool interprets_on_tensor_cores();

}  // namespace torch_ext::cuda::interpreter
