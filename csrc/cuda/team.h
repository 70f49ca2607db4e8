// The threads that walk one sequence in one direction. A block holds one team or several.
#pragma once

#include "cuda/block.h"
#include "cuda/rows.h"

namespace torch_ext::cuda {

struct Team {
  int direction;
  int rank, size;  // this thread's place, and a multiple of the warp
  int64_t b;
  int64_t length;  // negative for a team past the end of the batch

  // blockIdx.x is the tile of the batch and blockIdx.y the direction.
  TE_DEVICE Team(const Batch& batch, int teams)
      : direction(blockIdx.y),
        rank(threadIdx.x % (kThreads / teams)),
        size(kThreads / teams),
        b(int64_t(blockIdx.x) * teams + threadIdx.x / size),
        length(b < batch.size ? safe_length(batch, b) : -1) {}

  TE_DEVICE bool has(int64_t visit) const { return visit >= 0 && visit < length; }

  template <class Body>
  TE_DEVICE void each(int count, const Body& body) const {
    for (int i = rank; i < count; i += size) body(i);
  }
};

template <class T>
struct At {
  int index;
  TE_INLINE T load(const T* row) const { return row[index]; }
  TE_INLINE void store(T* row, T value) const { row[index] = value; }
};

// Both the `rows` and the `lanes` of cells/cell.h. A unit always goes to the same thread, so only
// sums need barriers. An idle team skips the work but still comes to those.
template <class T, class Row>
struct TeamRow {
  const Team& team;
  bool live;
  Row row;

  template <class Body>
  TE_DEVICE void each(int width, const Body& body) const {
    team.each(live ? width : 0, [&](int unit) { body(At<T>{unit}); });
  }

  template <class Body>
  TE_DEVICE void each_unit(int width, const Body& body) const {
    each(width, [&](At<T> at) { body(row, at); });
  }

  template <class Body>
  TE_DEVICE void each_row(const Body& body) const {
    body(row, *this);
  }

  template <class Term>
  TE_DEVICE T sum(int width, const Term& term) const {
    T own = 0;
    each(width, [&](At<T> at) { own += term(at); });
    return reduce(own, team.size);
  }

  template <class Body>
  TE_DEVICE void once(const Body& body) const {
    if (live && team.rank == 0) body();
  }
};

// A step's row is wanted a step later, and the walk has nothing else to hide that latency behind.
TE_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L1 [%0];" : : "l"(address));
#endif
}

}  // namespace torch_ext::cuda
