// The threads that run one sequence in one direction. A block holds one sequence or several.
#pragma once

#include "cuda/block.h"
#include "cuda/loop.h"

namespace torch_ext::cuda {

struct SequenceThreads : Sequence {
  int rank, size;  // this thread's index, and a multiple of the warp

  // blockIdx.x is the tile of the batch and blockIdx.y the direction.
  TE_DEVICE SequenceThreads(const Batch& batch, int sequences)
      : Sequence(
            sequence_at(batch, blockIdx.y,
                        int64_t(blockIdx.x) * sequences + threadIdx.x / (kThreads / sequences))),
        rank(threadIdx.x % (kThreads / sequences)),
        size(kThreads / sequences) {}

  template <class Body>
  TE_DEVICE void each(int count, const Body& body) const {
    for (int i = rank; i < count; i += size) body(i);
  }
};

// The `at` of cells/record.h.
template <class T>
struct At {
  int index;
  Format stored;

  TE_DEVICE T load(const T* row) const { return row[index]; }
  TE_DEVICE void store(T* row, T value) const { row[index] = value; }
  TE_DEVICE T load_stored(const void* row, int offset) const {
    return load_as<T>(row, offset + index, stored);
  }
  TE_DEVICE void store_stored(void* row, T value) const { store_as(row, index, stored, value); }
  TE_DEVICE T load_flags(const std::uint8_t* row, int bit) const { return row[index] >> bit & 1; }
};

// The Lanes of cells/record.h. A unit always goes to the same thread, so only sums need barriers.
// An idle sequence's threads skip the work but still come to those.
template <class T>
struct ThreadLanes {
  const SequenceThreads& threads;
  bool live;
  Format stored;

  template <class Body>
  TE_DEVICE void each(int width, const Body& body) const {
    threads.each(live ? width : 0, [&](int unit) { body(At<T>{unit, stored}); });
  }

  template <class Term>
  TE_DEVICE T sum(int width, const Term& term) const {
    T own = 0;
    each(width, [&](At<T> at) { own += term(at); });
    return reduce(own, threads.size);
  }

  template <class Body>
  TE_DEVICE void once(const Body& body) const {
    if (live && threads.rank == 0) body();
  }
};

}  // namespace torch_ext::cuda
