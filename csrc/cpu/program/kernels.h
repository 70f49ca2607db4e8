// The instructions that need nothing but their operands, each over a block of rows.
#pragma once

#include "program/plan.h"

namespace torch_ext::cpu {

// How an area numbers its rows.
enum Numbering { kUnnumbered, kBySequence, kInSpan, kInRecord, kNumberings };

// Adjacent rows, and the first one's number in each of those ways.
struct Block {
  int64_t first[kNumberings];
  int64_t count;
};

template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;
  Numbering numbering = kUnnumbered;

  TE_INLINE T* of(const Block& block) const { return data + block.first[numbering] * stride; }
};

// An instruction with the addresses of one thread.
template <class T>
struct Bound {
  using Kernel = void (*)(const Bound&, const Block&);

  Kernel run = nullptr;  // null for an instruction that is not one of this file's
  Rows<T> result, operands[3];
  const program::Instruction* instruction;

  // A map's loops, innermost first and merged where they can be. The outermost is over the rows.
  int loop_count;
  int64_t counts[4], strides[4][4];  // by loop, then for the operands and the result
  Kernel run_two_loops;
};

// Fills in the rest, given the instruction and the addresses.
template <class T>
void choose_kernel(Bound<T>& bound);

}  // namespace torch_ext::cpu
